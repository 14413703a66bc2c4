"""Norms and clipped gradients equal a float64 computation on the whole, unsharded gradients.

Each check makes all of its calls before it compares, so a wrong result leaves no rank waiting.
"""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from clipping import check_clipped, check_norm, clipped_within, coarsest, near
from layouts import Grads, build

from bitproof.judge.check import Mismatch
from bitproof.oracle import BF16
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.clipping import NORM_ERROR, total_norm

NUMPY = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.bfloat16: BF16,
    torch.float16: np.float16,
    torch.float8_e4m3fn: "float8_e4m3fn",
}


def call(clip, grads, p=2.0, fraction=0.3, parameters=None, repeats_first=False):
    """Clips to a fraction of the norm. Returns the comparison, to be made later."""
    want = total_norm(grads.whole, p)
    before = grads.local()
    present = [parameter for parameter in grads.parameters if parameter.grad is not None]
    dtypes = [NUMPY[parameter.dtype] for parameter in present]
    is_partial = [
        any(p.is_partial() for p in getattr(own.grad, "placements", ())) for own in present
    ]
    max_norm, narrow = fraction * want, coarsest(dtypes)
    got = clip(grads, max_norm, p, parameters)

    def compare(check):
        twice = total_norm([*grads.whole, grads.whole[0]], p)
        predicted = {"The gradient that is listed twice is counted twice": near(twice)}
        norm = check_norm(check, got, want, narrow, predicted if repeats_first else None)
        for i, (old, new, dtype) in enumerate(zip(before, grads.local(), dtypes, strict=True)):
            if fraction > 1:
                check.same_bits("gradient below the threshold", new, old)
                continue
            estimate, others = partial(clipped_within, old, norm, max_norm, dtype), {}
            if repeats_first and i == 0:
                again = clipped_within(estimate(0).value, norm, max_norm, dtype, 2 * NORM_ERROR)
                others["The gradient that is listed twice is clipped twice"] = again
            if is_partial[i]:
                others["The Partial gradient is as it was before"] = Estimate(old, np.zeros(()))
            check_clipped(check, "clipped gradient", new, estimate, narrow, others)

    return compare


RARE_NORMS = [pytest.param(p, marks=pytest.mark.sizes(2)) for p in (1.0, 3.0)]


@pytest.mark.parametrize("p", [2.0, *RARE_NORMS], ids="p{:g}".format)
def test_layout(check, clip, layout, p, device, rng):
    call(clip, build(layout, device, rng), p)(check)


def test_inf_norm(check, clip, layout, device, rng):
    """With the largest element in each gradient in turn."""
    count = len(build(layout, device, rng).whole)
    calls = [call(clip, build(layout, device, rng, peak=i), math.inf) for i in range(count)]
    for compare in calls:
        compare(check)


@pytest.mark.layouts("fsdp")
def test_below_threshold(check, clip, layout, device, rng):
    call(clip, build(layout, device, rng), fraction=1.01)(check)


@pytest.mark.sizes(1)
@pytest.mark.layouts("fsdp")
def test_zero_gradients(check, clip, layout, device, rng):
    grads = build(layout, device, rng, size=0)
    check.at_most("norm", abs(clip(grads, 1.0)), 0)
    for grad in grads.local():
        check.same_bits("gradient", abs(grad), np.zeros_like(grad))


@pytest.mark.sizes(1)
@pytest.mark.layouts("fsdp")
def test_many_tensors(check, clip, layout, device, rng):
    """There are more tensors than one launch of a fused kernel takes."""

    def repeated(grads, world):
        for _ in range(75):
            layout(grads, world)

    call(clip, build(repeated, device, rng))(check)


@pytest.mark.sizes(1)
@pytest.mark.layouts("replicas", "plain_shards")
def test_strided_gradients(check, clip, layout, device, rng):
    grads = build(layout, device, rng)
    for parameter in grads.parameters:
        parameter.grad = parameter.grad.t().contiguous().t()
    call(clip, grads)(check)


@pytest.mark.layouts("uneven")
@pytest.mark.parametrize("p", [2.0, math.inf], ids="p{:g}".format)
def test_norm_as_number(check, clip, layout, p, device, rng):
    """A training loop logs `float(norm)`. Of an unreduced DTensor, that is the local part."""
    grads = build(layout, device, rng, peak=0)
    want = total_norm(grads.whole, p)
    own = {"That is the maximum of this rank's own part": near(total_norm(grads.local(), p))}
    got = float(clip.returned(grads, 2 * want, p))
    check_norm(check, got, want, predictions=own if p == math.inf else None)


KINDS = {
    "bf16": {"dtypes": [torch.bfloat16]},
    "fp16": {"dtypes": [torch.float16]},
    "fp32_and_bf16": {"dtypes": [torch.float32, torch.bfloat16]},
    "fp8": {"dtypes": [torch.float8_e4m3fn]},
    "fp64": {"dtypes": [torch.float64]},
    "huge_fp16": {"dtypes": [torch.float16], "size": 2.0**13},
    "huge_fp32": {"size": 2.0**100},
    "tiny_fp32": {"size": 2.0**-100},
}


@pytest.mark.sizes(2)
@pytest.mark.layouts("fsdp")
@pytest.mark.parametrize("kind", KINDS)
def test_dtype_and_magnitude(check, clip, layout, kind, device, rng):
    """Several draws, since the norm of one may happen to be a whole number."""
    for compare in [call(clip, build(layout, device, rng, **KINDS[kind])) for _ in range(5)]:
        compare(check)


@pytest.mark.sizes(1)
@pytest.mark.layouts("fsdp")
def test_many_elements(check, clip, layout, device, rng):
    """2^24 on each rank: a running float32 sum loses the later ones."""
    row = rng.standard_normal(4096).astype(np.float32)
    grads = build(layout, device, rng)
    like = grads.parameters[0]
    repeats = 2**12
    local = torch.tensor(row, device=device).repeat(repeats, 1)
    grad = type(like).from_local(local, like.device_mesh, like.placements)
    big = Grads(device, None, [torch.nn.Parameter(grad)], fsdp_group=grads.fsdp_group)
    big.parameters[0].grad = grad
    want = total_norm([row], 2) * math.sqrt(repeats * dist.get_world_size())
    # It is 0.07% too low with 16 vector lanes, and fewer lanes give longer sums.
    low = {"That is as low as a long sum in float32 can be": (0.99 * want, want)}
    check_norm(check, clip(big, 2 * want), want, predictions=low)


@pytest.mark.layouts("uneven", "plain_among_shards", "mixed_meshes", "pipeline")
@pytest.mark.parametrize("p", [2.0, math.inf], ids="p{:g}".format)
@pytest.mark.parametrize("poison", [math.nan, math.inf], ids=str)
def test_nonfinite(check, clip, layout, poison, p, device, rng):
    """The value is on the first rank, and then on the last. Every rank's norm must show it.

    Replicas are equal, so it is also on every rank that has a copy of that shard.
    """
    norms = {}
    for rank in (0, dist.get_world_size() - 1):
        grads = build(layout, device, rng)
        grad = grads.parameters[-1].grad
        if _holds_copy(layout, rank):
            getattr(grad, "to_local", grad.detach)().view(-1)[0] = poison
        norms[rank] = clip(grads, 1.0, p), grads.whole
    for rank, (norm, whole) in norms.items():
        check.output("norm", np.float64(str(norm)), np.float64(poison))
        check.measure("finite norms", math.isfinite(norm), 0)
        is_element = any((np.abs(grad) == norm).any() for grad in whole)
        cause = "That is the maximum of other elements" if is_element else None
        with check.explaining(lambda cause=cause: cause):
            if math.isfinite(norm):
                raise Mismatch(f"the norm is finite ({norm:g}), with {poison} on rank {rank}")


def _holds_copy(layout, rank):
    """Whether this rank's part of its last gradient is also that of `rank`."""
    own, half = dist.get_rank(), max(dist.get_world_size() // 2, 1)
    copies = {"plain_among_shards": True, "mixed_meshes": own // half == rank // half}
    return copies.get(layout.__name__, own == rank)


@pytest.mark.sizes(1)
@pytest.mark.layouts("uneven")
def test_rank_without_gradients(check, clip, layout, device, rng):
    grads = build(layout, device, rng)
    world = dist.get_world_size()
    grads.whole = [whole[: -(-len(whole) // world) * (world - 1)] for whole in grads.whole]
    for parameter in grads.parameters if dist.get_rank() == world - 1 else ():
        parameter.grad = None
    call(clip, grads)(check)


@pytest.mark.layouts("pipeline")
def test_frozen_stage(check, clip, layout, device, rng):
    grads = build(layout, device, rng)
    del grads.whole[0]
    for parameter in grads.parameters if dist.get_rank(grads.pp_group) == 0 else ():
        parameter.grad = None
    call(clip, grads)(check)


@pytest.mark.layouts("fsdp")
@pytest.mark.parametrize("given", ["generator", "one_twice", "frozen_among"])
def test_parameter_list(check, clip, layout, given, device, rng):
    grads = build(layout, device, rng)
    first = grads.parameters[0]
    parameters = {
        "generator": iter(grads.parameters),
        "one_twice": [*grads.parameters, first],
        "frozen_among": [torch.nn.Parameter(first.detach() + 1, False), *grads.parameters],
    }
    call(clip, grads, parameters=parameters[given], repeats_first=given == "one_twice")(check)
