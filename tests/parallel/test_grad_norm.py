"""Gradient norms: AReaL's interface, the hard inputs, and the right values of real faults."""

import math
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from bitproof.oracle.clipping import total_norm
from bitproof.parallel.grad_norm import (
    clip_grad_by_total_norm_fp32,
    clip_grad_norm_,
    fsdp2_clip_grad_norm,
    get_grad_norm_fp32,
    get_main_grads_for_grad_norm,
    to_local_if_dtensor,
)

NORMS = [0.5, 1, 2, 3, 50, math.inf]


def parameter(grad, dtype=torch.float32, mesh=None, *placements):
    grad = grad if torch.is_tensor(grad) else torch.tensor(grad, dtype=torch.float64).to(dtype)
    if mesh is not None:
        grad = distribute_tensor(grad, mesh, placements or [Shard(0)], src_data_rank=None)
    made = torch.nn.Parameter(grad.clone())
    made.grad = grad
    return made


def local_grad(made):
    return to_local_if_dtensor(made.grad).tolist()


def without_groups(parameters, max_norm, norm_type=2.0):
    return fsdp2_clip_grad_norm(parameters, max_norm, None, norm_type=norm_type)


both = pytest.mark.parametrize("clip", [clip_grad_norm_, without_groups])


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("grads", [[], torch.tensor([3.0, -4.0])], ids=["none", "lone"])
def test_one_scalar_all_reduce_per_group_and_no_other_call(grads, p):
    data, model = MagicMock(), MagicMock()
    with patch("torch.distributed.all_reduce") as all_reduce:
        norm = get_grad_norm_fp32(grads, data, model, norm_type=p, offload_params=True)
    assert type(norm) is float
    assert norm == pytest.approx(total_norm([torch.as_tensor(grads).numpy()], p), rel=1e-12)
    assert [call.kwargs["group"] for call in all_reduce.call_args_list] == [data, model]
    assert all(call.args[0].numel() == 1 for call in all_reduce.call_args_list)
    assert data.mock_calls == model.mock_calls == []


@given(
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.half, torch.float8_e5m2]),
    st.lists(st.lists(st.floats(-1, 1), max_size=5), max_size=4),
    st.floats(0, 1),
    st.sampled_from(NORMS[1:]),
)
def test_any_dtype_and_magnitude(dtype, values, where, p):
    info = torch.finfo(dtype)
    size = info.tiny ** (1 - where) * (info.max / 32) ** where
    grads = [(torch.tensor(some, dtype=torch.float64) * size).to(dtype) for some in values]
    want = total_norm([np.zeros(1), *(grad.double().numpy() for grad in grads)], p)
    assert get_grad_norm_fp32(grads, norm_type=p) == pytest.approx(want, rel=1e-12, abs=1e-320)


@both
@pytest.mark.parametrize(
    ("grad", "dtype", "norm"),
    [
        ([1.0] * 3, torch.bfloat16, 3**0.5),
        ([40000.0] * 4, torch.float16, 80000),
        ([1e20] * 4, torch.float32, 2e20),
        ([3e38] * 1024, torch.float32, 96e38),
        ([1e300] * 4, torch.float64, 2e300),
        ([448.0] * 4, torch.float8_e4m3fn, 896),
        ([1.0] * 4, torch.complex64, 2),
    ],
)
def test_clipping_lands_on_the_threshold(clip, grad, dtype, norm):
    made = parameter(grad, dtype)
    assert clip([made], 0.5) == pytest.approx(norm, rel=1e-7)
    assert made.grad.dtype == dtype
    assert get_grad_norm_fp32(made.grad) == pytest.approx(
        0.5, rel=max(torch.finfo(dtype).eps, 1e-6)
    )


def test_a_long_sum_loses_nothing():
    assert get_grad_norm_fp32(torch.ones(2**26)) == pytest.approx(2**13, rel=1e-12)


@both
@pytest.mark.parametrize("how", [iter, lambda some: some * 2, lambda some: some[0]])
def test_a_generator_a_duplicate_or_a_lone_tensor(clip, how):
    made = parameter([3.0, 4.0])
    assert clip(how([made]), 1) == 5
    assert local_grad(made) == pytest.approx([0.6, 0.8])


@both
def test_a_sparse_gradient(clip):
    table = torch.nn.Embedding(4, 1, sparse=True)
    table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
    assert clip(table.parameters(), 1) == 5
    assert table.weight.grad.to_dense().flatten().tolist() == pytest.approx([0.6, 0, 0.8, 0])


@both
@pytest.mark.parametrize(("other", "max_norm"), [(math.nan, 1), (math.inf, 1), (0.0, 0)])
def test_no_clipping_by_a_nonfinite_norm_or_a_zero_threshold(clip, other, max_norm):
    made = parameter([3.0, 4.0])
    assert clip([made, parameter([other])], max_norm) == pytest.approx(5 + other, nan_ok=True)
    assert local_grad(made) == [3, 4]


@both
@pytest.mark.parametrize(
    ("max_norm", "p", "word"),
    [(-1, 2, "max_norm"), (1, 0, "norm_type"), (1, math.nan, "norm_type")],
)
def test_bad_arguments_are_named(clip, max_norm, p, word):
    with pytest.raises(ValueError, match=f"Invalid {word}"):
        clip([parameter([1.0])], max_norm, p)


def test_clipping_by_a_given_norm():
    made, frozen = parameter([3.0, 4.0]), torch.zeros(1)
    assert clip_grad_by_total_norm_fp32([made, frozen], max_norm=1, total_norm=10.0) is None
    assert local_grad(made) == pytest.approx([0.3, 0.4])
    assert get_main_grads_for_grad_norm([made, frozen], tensor_parallel_rank=0)[0] is made.grad
    assert get_main_grads_for_grad_norm([made], tensor_parallel_rank=1) == []
    assert to_local_if_dtensor(frozen) is frozen


def _faults():
    """The inputs of public bugs. The F numbers are those of docs/faults.md."""
    rank = dist.get_rank()
    world = dist.group.WORLD
    tp = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    seen = {}

    def record(name, parameters, clip, max_norm=100, **groups):
        norm = clip(parameters, max_norm, **groups)
        seen.setdefault(name, []).append(
            (norm, local_grad(parameters[0]) if norm > max_norm else [])
        )

    for clip, fsdp, tensor, stages in (
        (clip_grad_norm_, {}, {}, {"pp_group": world}),
        (
            fsdp2_clip_grad_norm,
            {"fsdp_group": world},
            {"fsdp_group": None, "tp_group": world},
            {"fsdp_group": None, "pp_group": world},
        ),
    ):
        mixed = [parameter([2.0, 2.0], mesh=tp), parameter([1.0], torch.float32, tp, Replicate())]
        record("F21", mixed, clip, **tensor)
        record("F22", [parameter([5.0, 12.0], mesh=tp), parameter([0.0])], clip, **fsdp)
        record("F23", [parameter([[6.0], [8.0]][rank])], clip, 5, **stages)
        idle = parameter([3.0, 4.0, 9.0, 9.0], mesh=tp)
        idle.grad = None if rank else idle.grad
        record("F24", [idle], clip, **fsdp)
        record("F25", [parameter([3.0, 4.0], mesh=tp)], clip, **fsdp)
        record("F26", [parameter([1.0] * (128 + rank), torch.bfloat16)], clip, **stages)
        record("F27", [parameter([300.0, 400.0], torch.float16, tp)], clip, 1, **fsdp)
    record("F24", [] if rank else [parameter([3.0, 4.0])], fsdp2_clip_grad_norm, fsdp_group=world)
    main = get_main_grads_for_grad_norm(mixed, rank)
    seen["F21"].append((get_grad_norm_fp32(main, None, world), []))
    return seen


def test_each_element_counts_once_across_shards_replicas_and_stages():
    norms = {"F21": 3, "F22": 13, "F23": 10, "F24": 5, "F25": 5, "F26": 257**0.5, "F27": 500}
    for rank, seen in enumerate(on_ranks(2, _faults)):
        clipped = {"F23": [3 + rank], "F27": [[0.6, 0.8][rank]]}
        for name, norm in norms.items():
            for got, grads in seen[name]:
                assert got == pytest.approx(norm, rel=1e-12), name
                assert grads == pytest.approx(clipped.get(name, []), rel=2**-11), name


EXTREMES = [(1e-200, 2), (1e200, 2), (1e-30, 50), (1e30, 50), (1e300, 1), (1e-310, math.inf)]


def _extremes():
    grads = {
        size: torch.tensor([size * (3 + dist.get_rank())], dtype=torch.float64)
        for size, _ in EXTREMES
    }
    return [get_grad_norm_fp32(grads[size], dist.group.WORLD, norm_type=p) for size, p in EXTREMES]


def test_powers_beyond_float64_across_ranks():
    want = [total_norm([np.array([3 * size, 4 * size])], p) for size, p in EXTREMES]
    assert on_ranks(2, _extremes) == [pytest.approx(want, rel=1e-12, abs=0)] * 2


def _overlapping():
    made = parameter([3.0, 4.0], mesh=init_device_mesh("cpu", (2,)))
    fsdp2_clip_grad_norm([made], 1, dist.group.WORLD, dist.group.WORLD)


def test_overlapping_groups_are_refused():
    with pytest.raises(ValueError, match="overlap"):
        on_ranks(2, _overlapping)
