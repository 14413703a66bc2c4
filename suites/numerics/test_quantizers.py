"""Codes and scales equal the oracle's, bit for bit, rowwise and columnwise."""

from dataclasses import replace
from functools import partial

import inputs
import numpy as np
import pytest
import torch
from closest import closest
from variants import nearest, variants

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.formats import E8M0
from bitproof.judge.arrays import DTYPES
from bitproof.judge.backend import from_backend
from bitproof.judge.figures import figures_of
from bitproof.judge.quantizer import check_quantized, check_quantizer
from bitproof.oracle import bounds
from bitproof.recipes import DelayedScaling, FloatScaling, rotates
from bitproof.stored.golden.reference import ORACLE

FAMILIES = [
    *((family, dtype) for family in inputs.FAMILIES for dtype in ("fp32", "bf16")),
    *((family, "fp16") for family in inputs.IN_FLOAT16),
]
SHAPES = {
    "ragged": lambda x: x[:131, :135].copy(),
    "one_element": lambda x: x[:1, :1].copy(),
    "vector": lambda x: x[0].copy(),
    "leading_dims": lambda x: x.reshape(2, 5, 16, -1),
    "transposed": lambda x: x.T,
    "strided": lambda x: x[:128:2, 32::2],
    "no_rows": lambda x: x[:0],
    "no_columns": lambda x: x[:, :0],
}


def both_copies(check, backend, x, spec):
    """Returns the backend's rowwise copy."""
    search = partial(closest, backend)
    rowwise = check_quantizer(check, backend, x, spec, closest=search)
    x = inputs.exact_under_hadamard(x) if rotates(spec) else x
    check_quantizer(check, backend, x, spec, columnwise=True, closest=search)
    return rowwise


def offered(backend, recipe, specs):
    """Those of the specs that the backend has. It may quantize only weights."""
    refused = variants(backend, recipe)
    return [spec for spec in dict.fromkeys(specs) if not refused.get(nearest(spec))]


def test_available(backend, reason):
    """Puts the reason for each recipe or variant that does not run into the report."""
    raise Unsupported(reason)


@pytest.mark.parametrize(
    ("family", "dtype"), FAMILIES, ids=[f"{f.__name__}-{dtype}" for f, dtype in FAMILIES]
)
def test_quantize(check, backend, spec, family, dtype, rng):
    both_copies(check, backend, family(rng, spec, DTYPES[dtype]), spec)


@pytest.mark.only(lambda recipe: 128 in recipe.weight.tile)
@pytest.mark.parametrize("family", inputs.FAMILIES, ids=lambda family: family.__name__)
def test_whole_blocks(check, backend, recipe, family, rng):
    """With no ragged edge, a backend may take a faster path."""
    for spec in offered(backend, recipe, recipe.specs):
        for dtype in (DTYPES["fp32"], oracle.BF16):
            both_copies(check, backend, family(rng, spec, dtype)[:128, :256].copy(), spec)


@pytest.mark.parametrize("shape", SHAPES)
def test_shape(check, backend, recipe, shape, rng):
    for spec in offered(backend, recipe, map(nearest, recipe.specs)):
        both_copies(
            check, backend, SHAPES[shape](inputs.heavy_tailed(rng, spec, oracle.BF16)), spec
        )


def test_buffers(check, backend, recipe, rng):
    """Two calls on one view into a flat buffer, refilled in between. The second has less range."""
    spec = nearest(recipe.weight)
    shape = (64, 256)
    tensors = [(rng.standard_normal(shape) * size).astype(oracle.BF16) for size in (5, 0.3)]
    view = backend.tensor(np.ones(64 * 257, oracle.BF16))[64:].view(shape)
    search = partial(closest, backend)
    results = []
    for x in tensors:
        view.data.copy_(backend.tensor(x))
        results.append(backend.quantize_tensor(view, spec))
    for name, x, q in zip(("first call", "second call"), tensors, results, strict=True):
        got = from_backend(q, spec)
        if check_quantized(check, x, got, name=name, findings=backend.findings, closest=search):
            check.covers.add("quantizer")


def test_threads(check, backend, recipe, rng):
    """A matrix large enough for a kernel to split among threads, of which there are three."""
    x = rng.standard_t(3, (544, 384)).astype(oracle.BF16)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        both_copies(check, backend, x, offered(backend, recipe, map(nearest, recipe.specs))[0])
    finally:
        torch.set_num_threads(before)


@pytest.mark.full
def test_large(check, backend, spec, rng):
    """More tiles than one wave of a GPU holds."""
    both_copies(check, backend, rng.standard_t(3, (2080, 4128)).astype(oracle.BF16), spec)


def test_tensor(check, backend, recipe, stored, options):
    """Each of --tensors is quantized as the recipe's weight, and at full level as each operand."""
    if stored.role == "other":
        raise Unsupported(f"a tensor of type {stored.dtype} is not quantized")
    if stored.role != "values":
        spoilt = int((~stored.read().float().isfinite()).sum())
        check.at_most(f"{stored.role} that are not finite", spoilt, 0, "The file itself is broken.")
        raise Unsupported(f"{stored.role} are not quantized again. They are all finite")
    x = stored.load()
    weight = nearest(recipe.weight)
    if got := both_copies(check, backend, x, weight):
        check.figures = figures_of(x, got)
    for spec in offered(backend, recipe, map(nearest, recipe.specs)) if options.full else ():
        if spec != weight:
            both_copies(check, backend, x, spec)


def test_golden(check, backend, golden):
    golden.judge(check, backend)


def test_dequantize(check, backend, spec, rng):
    """Every code, under every scale byte or a wide range of float scales."""
    q = oracle.quantize(inputs.wide(rng, spec, np.float32) * np.float32(2.0**-40), spec)
    scales = dict(q.scales)
    block = spec.scales[0]
    if block.format:
        count = 256 if block.format == E8M0 else 128  # a scale is never negative
        every = np.arange(scales[block.name].size) % count
        scales[block.name] = every.astype(np.uint8).reshape(scales[block.name].shape)
    used_bits = spec.format.bits * spec.format.codes_per_byte
    codes = rng.integers(2**used_bits, size=q.codes.shape, dtype=np.uint8)
    q = replace(q, codes=codes, scales=scales)
    if len(scales) == 1:
        check.same_bits("values", backend.dequantize(q), q.dequantize())
    else:  # two scales can be applied in any order: three roundings at most
        exact = q.exact()
        check.within(
            "values", backend.dequantize(q), bounds.Estimate(exact, 3 * bounds.UNIT * abs(exact))
        )


@pytest.mark.only(lambda spec: isinstance(spec, DelayedScaling))
@pytest.mark.parametrize(
    ("history_len", "margin", "algo"),
    [(1024, 0, "max"), (4, 0, "max"), (1, 0, "max"), (3, 2, "most_recent")],
)
def test_delayed_update(check, backend, spec, history_len, margin, algo, rng):
    spec = replace(spec, history_len=history_len, margin=margin, algo=algo)
    sizes = [1, 8, 0.1, 0.1, 0, 0.2, 0.1, 0.1, np.inf, 3, *[2.0**-126] * 5, 2.0**100, 1]
    steps = [(rng.uniform(-1, 0.5, (16, 32)) * size).astype(np.float32) for size in sizes]
    steps[2][3, 3] = np.nan
    results = zip(steps, backend.delayed(steps, spec), ORACLE.delayed(steps, spec), strict=True)
    in_force = 1.0
    for i, (x, (got, scale, history), (_, right_scale, right_history)) in enumerate(results):
        check_quantized(check, x, got, scale=in_force, name=f"step {i}")
        in_force = float(right_scale)
        check.same_bits(f"scale after step {i}", scale, right_scale)
        check.same_bits(f"history after step {i}", history, right_history)


@pytest.mark.only(lambda recipe: recipe.input.tile[1] is not None)
@pytest.mark.parametrize(
    "shape", [(3, 4), (128, 4), (130, 6), (258, 9)], ids="{0[0]}x{0[1]}".format
)
@pytest.mark.usefixtures("poisoned_memory")
def test_scale_layout(check, backend, recipe, shape, rng):
    """Each scale is where the GEMM will look for it, and the padding is zero."""
    if isinstance(recipe.input, FloatScaling):
        scales = rng.uniform(1, 2, shape).astype(np.float32)
        want = oracle.transpose_scales(scales)
        check.same_bits("transpose_scales", backend.transpose_scales(scales), want)
    else:
        scales = rng.integers(1, 127, shape, dtype=np.uint8)
        check.same_bits("swizzle", backend.swizzle(scales), oracle.swizzle(scales))
