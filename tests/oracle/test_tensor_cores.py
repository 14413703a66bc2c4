"""The oracle's tensor cores, against recordings of real GPUs and against MMA-Sim."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import SHARED
from safetensors.numpy import load_file

from bitproof import oracle
from bitproof.errors import BadInput
from bitproof.oracle import tensor_cores
from bitproof.oracle.matching import matching_schedule
from bitproof.oracle.operand import Blocks, Operand
from bitproof.oracle.schedules import Schedule, multiply, usual_schedule
from bitproof.oracle.tensor_cores import UNITS, accumulate, gpu_family

f32 = np.float32
DTYPES = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "bf16": oracle.BF16,
    "fp16": np.dtype(np.float16),
}
RECORDINGS = {
    f"{gpu}-{element}": UNITS[gpu, "16-bit"]
    for gpu in tensor_cores.GPUS
    for element in ("bf16", "fp16")
} | {
    name.format(element): unit
    for element in ("e4m3", "e5m2")
    for name, unit in {
        "ada-{}": UNITS["ada", "fp8"],
        "h100-{}": UNITS["h100", "fp8"],
        "b200-{}-via-fp16": UNITS["b200", "fp8 as fp16"],
    }.items()
}
HOPPER = UNITS["h100", "fp8"]


def matches(name, unit, count=5000):
    """A recording is of dot products, so they are the diagonals of small GEMMs."""
    if not (file := SHARED / f"tensor-cores/{name}.safetensors").is_file():
        pytest.skip("the recordings are absent (../shared/tensor-cores)")
    data = load_file(file)
    element = name.split("-")[1]
    assert len(data["d"]) == 5000
    same = 0
    for start in range(0, count, 25):
        a, b, c, d = (data[key][start : start + 25] for key in "abcd")
        sides = (Operand(codes.view(DTYPES[element]), element) for codes in (a, b))
        got = accumulate(unit, *sides, np.diag(c.view(f32)) if c.any() else None)
        same += np.count_nonzero(np.diag(got).view(np.uint32) == d)
    return same


@pytest.mark.parametrize("name", RECORDINGS)
def test_every_recorded_dot_product_matches(name):
    assert len(RECORDINGS) == 14
    assert matches(name, RECORDINGS[name]) == 5000


@pytest.mark.parametrize(
    "change", [{"chunk": 16}, {"aligned_bits": 12}, {"aligned_bits": 14}, {"result_bits": 23}]
)
def test_the_recordings_tell_a_near_miss(change):
    assert matches("h100-e4m3", replace(HOPPER, **change), 500) < 480


def hard_codes(rng, element, shape, family):
    """Bit patterns, with a quarter of them zero."""
    dtype = DTYPES[element]
    info = ml_dtypes.finfo(dtype)
    sign = 1 << (info.bits - 1)
    largest, one = np.array([info.max, 1], dtype).view(f"u{dtype.itemsize}").astype(int)
    binade = 1 << info.nmant
    low, high = {
        "subnormal": (0, 2 * binade),
        "overflow": (largest - 3 * binade, largest + 1),
        "finite": (0, largest + 1),
        # In bf16, products of these are near the end of float32's range.
        "underflow": (max(0, one - 72 * binade), max(binade, one - 62 * binade)),
    }.get(family, (one - 4 * binade, one + 4 * binade))
    codes = rng.integers(low, high, shape) * (rng.random(shape) < 0.75)
    if family == "special":
        codes[rng.random(shape) < 0.002] = largest + 1  # infinity, or NaN in E4M3
        codes[rng.random(shape) < 0.001] = sign - 1
    return (codes | sign * rng.integers(2, size=shape)).astype(f"u{dtype.itemsize}")


def hard_pair(rng, elements, family):
    a, b = (hard_codes(rng, e, (12, 128), family).view(DTYPES[e]) for e in elements)
    if family == "cancelling":  # all but a few products have a twin of the other sign
        a[:, 1:-4:2] = a[:, :-4:2]
        b[:, 1:-4:2] = -b[:, :-4:2]
    return a, b


def accumulators(rng):
    """None, moderate ones, and any bit pattern."""
    bits = rng.integers(2**32, size=(12, 12), dtype=np.uint32)
    bits[::2] &= 0x80FFFFFF  # subnormal, or nearly
    return None, rng.standard_normal((12, 12), f32) * 100, bits.view(f32)


def tensor(x):
    bits = torch.from_numpy(np.ascontiguousarray(x).view(f"i{x.itemsize}"))
    return bits.view(getattr(torch, x.dtype.name))


def assert_agrees(peer, unit, left, right, their_operands, their_scales, rng):
    for c in accumulators(rng):
        start = torch.zeros(12, 12) if c is None else tensor(c)
        want = peer(their_operands[0], their_operands[1].t(), start, *their_scales).numpy()
        got = accumulate(unit, left, right, c)
        np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))


@pytest.fixture
def nv():
    return pytest.importorskip("mmasim.nv_ptx", reason="mmasim is not installed")


FAMILIES = ["normal", "subnormal", "underflow", "cancelling", "overflow", "finite", "special"]
PAIRS = [("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e5m2", "e5m2")]
INSTRUCTIONS = {
    "a100": ("MMA", "Ampere", "m16n8k{k}.f32.{a}.{b}.f32"),
    "ada": ("MMA", "Ada Lovelace", "m16n8k{k}.f32.{a}.{b}.f32"),
    "h100": ("WGMMA", "Hopper", "m64n8k{k}.f32.{a}.{b}"),
    "b200": ("TCGen05MMA", "Blackwell", "m64n8k{k}.kind::{kind}.f32.{a}.{b}"),
}


@pytest.mark.parametrize(
    ("gpu", "elements"),
    [(gpu, (e, e)) for gpu in INSTRUCTIONS for e in ("bf16", "fp16")]
    + [(gpu, pair) for gpu in ("ada", "h100", "b200") for pair in PAIRS],
    ids=str,
)
def test_mmasim_agrees_on_hard_inputs(nv, gpu, elements):
    rng = np.random.default_rng(0)
    kind, architecture, pattern = INSTRUCTIONS[gpu]
    a, b = (element.replace("fp16", "f16") for element in elements)
    shape = {"k": 32, "kind": "f8f6f4"} if a[0] == "e" else {"k": 16, "kind": "f16"}
    peer = getattr(nv, kind)(architecture, pattern.format(a=a, b=b, **shape))
    for family in FAMILIES:
        pair = hard_pair(rng, elements, family)
        left, right = map(Operand, pair, elements)
        unit = tensor_cores.unit_for(gpu, left, right)
        assert_agrees(peer, unit, left, right, [tensor(x) for x in pair], (), rng)


def e8m0_scales(rng, blocks, spread):
    codes = rng.integers(127 - spread, 128 + spread, (12, blocks)).astype(np.uint8)
    codes[0, 0] = 255
    return codes.view(ml_dtypes.float8_e8m0fnu)


@pytest.mark.parametrize("elements", PAIRS[:2], ids=str)
@pytest.mark.parametrize("spread", [3, 127])
def test_mmasim_agrees_on_mxfp8(nv, elements, spread):
    rng = np.random.default_rng(0)
    instruction = "m128n8k32.kind::mxf8f6f4.block32.f32.{}.{}.ue8m0".format(*elements)
    step = nv.TCGen05MMABlockScale("Blackwell", instruction)

    def peer(a, b, c, alpha, beta):  # it takes one instruction at a time
        for i in range(4):
            k = slice(32 * i, 32 * i + 32)
            c = step(a[:, k], b[k], c, alpha[:, i : i + 1], beta[i : i + 1])
        return c

    for family in FAMILIES:
        pair = hard_pair(rng, elements, family)
        scales = [e8m0_scales(rng, 4, spread) for _ in pair]
        blocks = (Blocks(s.astype(np.float64), 32, "e8m0") for s in scales)
        left, right = map(Operand, pair, elements, blocks)
        theirs = [tensor(x) for x in pair], (tensor(scales[0]), tensor(scales[1]).t())
        assert_agrees(peer, UNITS["b200", "mxfp8"], left, right, *theirs, rng)


@pytest.mark.parametrize(("kind", "width"), [("e4m3", 16), ("e8m0", 32), ("e8m0", 16)])
def test_mmasim_agrees_on_fp4(nv, kind, width):
    rng = np.random.default_rng(0)
    instruction = f"m128n8k64.kind::mxf4nvf4.block{width}.f32.e2m1.e2m1.u{kind}"
    peer = nv.TCGen05MMABlockScale("Blackwell", instruction)
    for density, spread in [(1, 3), (0.2, 30), (0.2, 127), (1, 127)]:
        codes = rng.integers(16, size=(2, 12, 128)) * (rng.random((2, 12, 128)) < density)
        values = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(f32)
        values[:, :, 1:32:2] = values[:, :, :32:2] * np.array([1, -1])[:, None, None]
        if kind == "e4m3":
            scales = rng.integers(256, size=(2, 12, 8)).astype(np.uint8).view(DTYPES[kind])
        else:
            scales = [e8m0_scales(rng, 128 // width, spread) for _ in values]
        left, right = (
            Operand(v, "e2m1", Blocks(s.astype(np.float64), width, kind))
            for v, s in zip(values, scales, strict=True)
        )
        theirs = [tensor(v) for v in values], (tensor(scales[0]), tensor(scales[1]).t())
        assert_agrees(peer, UNITS["b200", "fp4"], left, right, *theirs, rng)


def operands(recipe, m=6, n=9, k=700):
    rng = np.random.default_rng(1)
    return [
        Operand.of(oracle.quantize(rng.standard_t(3, (rows, k)).astype(f32), recipe))
        for rows in (m, n)
    ]


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block", "mxfp8", "nvfp4"])
def test_an_operand_stands_for_the_same_values(recipe):
    x = np.random.default_rng(0).standard_normal((130, 150)).astype(f32)
    for spec in oracle.Linear(recipe).recipe.specs:
        q = oracle.quantize(x, spec)
        np.testing.assert_allclose(Operand.of(q).exact(), q.exact(), rtol=1e-15)


@pytest.mark.parametrize("recipe", ["current", "block", "mxfp8", "nvfp4"])
def test_tiles_and_transposes_change_no_bit(recipe, monkeypatch):
    left, right = operands(recipe)
    schedule = usual_schedule("h100" if recipe in ("current", "block") else "b200", left, right)
    whole = multiply(left, right, schedule)
    monkeypatch.setattr(tensor_cores, "_TILE", 128)
    np.testing.assert_array_equal(multiply(right, left, schedule).T, whole)


def test_promotion_and_split_k_add_chains_in_float32():
    left, right = operands("current")
    scale = f32(left.scale[0, 0]) * f32(right.scale[0, 0])

    def total(*starts):
        return sum(
            accumulate(HOPPER, left.part(k, k + 128), right.part(k, k + 128)) for k in starts
        )

    one = total(0, 128, 256, 384, 512, 640) * scale
    two = (total(0, 128, 256) + total(384, 512, 640)) * scale
    np.testing.assert_array_equal(multiply(left, right, Schedule(HOPPER, 128)), one)
    np.testing.assert_array_equal(multiply(left, right, Schedule(HOPPER, 128, splits=2)), two)
    fast = accumulate(HOPPER, left, right) * scale
    np.testing.assert_array_equal(multiply(left, right, Schedule(HOPPER)), fast)
    assert not np.array_equal(one, fast)


def test_the_bias_comes_after_the_scales():
    left, right = operands("current")
    bias = np.linspace(-3, 3, 9, dtype=f32)
    plain = multiply(left, right, Schedule(HOPPER))
    np.testing.assert_array_equal(multiply(left, right, Schedule(HOPPER), bias), plain + bias)
    scale = float(f32(left.scale[0, 0]) * f32(right.scale[0, 0]))
    once = (accumulate(HOPPER, left, right).astype(np.float64) * scale + bias).astype(f32)
    fused = multiply(left, right, Schedule(HOPPER, fused_bias=True), bias)
    np.testing.assert_array_equal(fused, once)
    assert not np.array_equal(fused, plain + bias)


@pytest.mark.parametrize("sizes", [(0, 3, 64), (3, 0, 64), (3, 2, 0)], ids=str)
@pytest.mark.parametrize("unit", [HOPPER, UNITS["b200", "fp8 as fp16"]])
def test_an_empty_gemm(sizes, unit):
    m, n, k = sizes
    left, right = (Operand(np.ones((rows, k)), "e4m3") for rows in (m, n))
    np.testing.assert_array_equal(multiply(left, right, Schedule(unit, 128)), np.zeros((m, n)))


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (Schedule(HOPPER, 128), "the tensor cores of h100, promoted every 128 terms"),
        (Schedule(UNITS["ada", "fp8"], splits=2), "of ada, not promoted, K split in 2"),
        (Schedule(HOPPER, 256, scaling="left_first"), "256 terms, the left scale first"),
        (Schedule(UNITS["h100", "fp8 as fp16"]), "the fp16 tensor cores of h100, not promoted"),
    ],
)
def test_a_schedule_is_named_from_its_bits(schedule, words):
    left, right = operands("current", 12, 12)
    name, found = matching_schedule(left, right, multiply(left, right, schedule), "h100")
    assert found == schedule
    assert name.endswith(words)


def test_one_wrong_bit_matches_no_schedule():
    left, right = operands("current", k=256)
    got = multiply(left, right, Schedule(HOPPER, 128))
    got.view(np.uint32)[5, 8] ^= 1
    assert matching_schedule(left, right, got) is None


def test_each_compute_capability_has_its_family():
    capabilities = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 3), (12, 0), (13, 0), None]
    families = [None, "a100", "a100", "ada", "h100", "b200", "b200", None, None]
    assert [gpu_family(capability) for capability in capabilities] == families


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Operand(np.ones((2, 2)), "fp8"), "unknown element type"),
        (lambda: Operand(np.ones(2), "e4m3"), "is a matrix"),
        (lambda: Operand(np.ones((2, 2)), "e4m3", scale=np.ones(3)), "3 row scales"),
        (lambda: Operand(np.ones((2, 33)), "e4m3", Blocks(np.ones((2, 1)), 32)), r"not \(2, 2\)"),
        (lambda: usual_schedule("a100", *operands("current")), "a100 has no tensor core"),
        (lambda: usual_schedule("v100", *operands("current")), "unknown GPU"),
        (lambda: Schedule(HOPPER, 48), "no multiple of 32"),
        (lambda: accumulate(HOPPER, operands("block")[0], operands("current")[0]), "line up"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(BadInput, match=message):
        make()
