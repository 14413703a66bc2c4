"""`check_gemm` passes sound kernels whose schedules it did not run, and fails wrong results."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.errors import BadInput
from bitproof.judge import gemm
from bitproof.judge.arrays import to_numpy, to_torch
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.gemm import check_gemm, skip_if_blind
from bitproof.oracle import BF16
from bitproof.oracle.limits import tolerance
from bitproof.oracle.modes import EMULATED, Mode
from bitproof.oracle.operand import Operand
from bitproof.oracle.schedules import Schedule, multiply, usual_schedule
from bitproof.oracle.tensor_cores import UNITS

f32, f16 = np.dtype(np.float32), np.dtype(np.float16)
PROMOTED, FAST = Mode("promoted", "h100"), Mode("fast", "h100")
SIXTEEN_BIT = Mode("promoted", reduced_split=True)
HOPPER, ADA = UNITS["h100", "fp8"], UNITS["ada", "fp8"]
pytestmark = pytest.mark.filterwarnings("ignore:overflow|invalid value:RuntimeWarning")


def draw(rng, family, m, n, k):
    a, b = rng.standard_normal((m, k)), rng.standard_normal((n, k))
    match family:
        case "heavy":
            a, b = rng.standard_t(2, (m, k)), rng.standard_t(3, (n, k))
        case "positive":
            a, b = abs(a), abs(b)
        case "sparse":  # as the gradient of a few tokens, with rows of padding
            a *= rng.random((m, k)) < 4 / k
            a[1::3] = 0
        case "outliers":
            a[:, rng.integers(k, size=2)] *= 300
            a *= 10.0 ** rng.uniform(-3, 0, (m, 1))
        case "softmax":  # one large negative term against many small positive ones
            a = np.exp(a) / np.exp(a).sum(axis=1, keepdims=True)
            a[np.arange(m), rng.integers(k, size=m)] -= 1
            b += 3
        case "cancelling":
            a, b = np.tile(abs(a[:, : k // 2]), 2), np.tile(abs(b[:, : k // 2]), 2)
            b[:, k // 2 :] *= -1
        case "repeated":
            a, b = a[[0] * m], b[[0] * n]
        case "constant":
            a, b = np.full_like(a, a[0, 0]), np.full_like(b, b[0, 0])
        case "one_coherent":  # a single output whose terms have one sign
            a[m // 3], b[n // 3] = abs(a[m // 3]), abs(b[n // 3])
    return a.astype(f32), b.astype(f32)


def as_operands(pair, recipe):
    if recipe in ("bf16", "fp32"):
        return [Operand(x.astype(BF16 if recipe == "bf16" else f32), recipe) for x in pair]
    return [Operand.of(oracle.quantize(x, recipe)) for x in pair]


def in_float32(left, right, rng):
    """Sums of dequantized operands: by BLAS, pairwise, and one by one in three orders."""
    a, b = (side.exact().astype(f32) for side in (left, right))
    terms = a[:, None] * b[None]
    yield from (a @ b.T, terms.sum(axis=2))
    for ordered in (terms[..., rng.permutation(left.depth)], np.sort(terms), terms[..., ::-1]):
        yield np.cumsum(ordered, axis=2)[..., -1]


def sound_kernels(mode, left, right, dtype, rng):
    if mode == EMULATED:
        return [total.astype(dtype) for total in in_float32(left, right, rng)]
    if mode == SIXTEEN_BIT:
        wide = Schedule(UNITS["h100", "16-bit"])
        schedules = [wide, replace(wide, splits=5), replace(wide, splits=16, reduction="rounded")]
        schedules += [replace(wide, splits=s, reduction="in_place") for s in (2, 6, 12)]
    elif mode.gpu == "b200":
        usual = usual_schedule("b200", left, right)
        schedules = [usual, replace(usual, splits=5), replace(usual, interval=256)]
    else:
        schedules = [Schedule(HOPPER, 32), Schedule(HOPPER, 256), Schedule(HOPPER, 384, splits=2)]
        schedules.append(Schedule(HOPPER, 128, splits=4, scaling="right_first"))
        if mode.accumulation == "fast":
            schedules[:2] = Schedule(HOPPER, splits=2), Schedule(HOPPER, splits=7)
            schedules.append(Schedule(ADA if mode.gpu is None else HOPPER))
    return [multiply(left, right, schedule, dtype=dtype) for schedule in schedules]


FAMILIES = ["normal", "heavy", "positive", "sparse", "outliers", "softmax", "cancelling"]
FAMILIES += ["repeated", "constant", "one_coherent"]
KINDS = [
    (EMULATED, "current"),
    (EMULATED, "fp32"),
    (PROMOTED, "current"),
    (PROMOTED, "block"),
    (FAST, "rowwise"),
    (Mode("fast"), "current"),
    (Mode("promoted", "b200"), "mxfp8"),
    (Mode("promoted", "b200"), "nvfp4"),
    (SIXTEEN_BIT, "bf16"),
]
each_kind = pytest.mark.parametrize(("mode", "recipe"), KINDS, ids=lambda value: str(value))


def false_alarms(mode, recipe, seed, sizes, dtypes):
    rng = np.random.default_rng(seed)
    check = Check(keep_going=True)
    for family in FAMILIES:
        left, right = as_operands(draw(rng, family, *sizes), recipe)
        for dtype in dtypes:
            for i, got in enumerate(sound_kernels(mode, left, right, dtype, rng)):
                name = f"{family} {sizes} {dtype} seed {seed} kernel {i}"
                check_gemm(check, name, left, right, got, mode)
    return [str(mismatch) for mismatch in check.mismatches]


@each_kind
def test_other_sound_schedules_pass(mode, recipe):
    dtype = BF16 if mode == SIXTEEN_BIT else f32
    assert false_alarms(mode, recipe, 0, (8, 8, 640), [dtype]) == []


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(
    "sizes", [(1, 2, 2048), (8, 8, 4096), (40, 50, 1024), (9, 70, 30)], ids=str
)
def test_other_sound_schedules_pass_at_more_sizes_and_seeds(mode, recipe, sizes):
    dtypes = [BF16] if mode == SIXTEEN_BIT else [f32, BF16]
    for seed in (1, 2):
        assert false_alarms(mode, recipe, seed, sizes, [dtypes[seed % len(dtypes)]]) == []


@each_kind
@pytest.mark.parametrize("depth", [576, pytest.param(16384, marks=pytest.mark.long)])
def test_one_percent_fails_on_a_few_bf16_outputs(mode, recipe, depth):
    rng = np.random.default_rng(0)
    left, right = as_operands(draw(rng, "normal", 8, 8, depth), recipe)
    *_, sound = sound_kernels(mode, left, right, f32, rng)
    for factor in (0.99, 1.01):
        with pytest.raises(Mismatch, match="out of bounds"):
            check_gemm(Check(), "y", left, right, (factor * sound).astype(BF16), mode)


@pytest.fixture
def pair():
    return draw(np.random.default_rng(0), "normal", 40, 70, 256)


def exact(left, right):
    return (left.exact() @ right.exact().T).astype(f32)


@pytest.mark.parametrize("mode", [EMULATED, FAST], ids=str)
def test_one_wrong_element_is_found_wherever_it_is(pair, mode):
    left, right = as_operands(pair, "current")
    got = exact(left, right)
    got[37, 66] += 0.2  # about 1% of a typical output
    with pytest.raises(Mismatch, match=r"1 of 2800 are out of bounds. First at \[37, 66\]"):
        check_gemm(Check(), "y", left, right, got, mode)


def test_noise_that_each_element_allows_fails_by_its_norm(pair):
    left, right = as_operands(pair, "current")
    want = tolerance(left, right, PROMOTED, f32)
    signs = np.random.default_rng(0).choice([-0.6, 0.6], want.value.shape)
    with pytest.raises(Mismatch, match="the norm of its error"):
        check_gemm(
            Check(), "y", left, right, (want.value + signs * want.slack).astype(f32), PROMOTED
        )


def test_a_large_output_is_sampled_and_keeps_its_indices(pair, monkeypatch):
    monkeypatch.setattr(gemm, "_WHOLE_UP_TO", 1000)
    monkeypatch.setattr(gemm, "_SAMPLED_SIDE", 8)
    left, right = as_operands(pair, "rowwise")
    bias = np.arange(70, dtype=f32)
    got = exact(left, right) + bias
    judged = check_gemm(Check(), "y", left, right, got, EMULATED, bias=bias, unquantized=got * 2)
    assert (judged.blind, judged.want) == (None, None)
    got[21, 33] = np.nan
    with pytest.raises(Mismatch, match=r"First at \[21, 33\]"):
        check_gemm(Check(), "y", left, right, got, EMULATED, bias=bias)


def test_what_fast_accumulation_loses_is_reported_and_fails_only_a_promise():
    left, right = as_operands(draw(np.random.default_rng(0), "positive", 8, 8, 4096), "current")
    got = multiply(left, right, Schedule(HOPPER))
    judged = check_gemm(Check(), "y", left, right, got, FAST)
    assert judged.blind is None
    assert judged.own_gain == pytest.approx(-0.07, abs=0.01)
    for wrong, mode in ((got, PROMOTED), (1.1 * exact(left, right), FAST)):
        with pytest.raises(Mismatch):
            check_gemm(Check(), "y", left, right, wrong, mode)


def test_limits_that_would_pass_a_wrong_result_are_blind(pair):
    left, right = as_operands(pair, "current")
    got = exact(left, right)
    big = np.full(70, 1e6, BF16)
    zeros = replace(left, values=0 * left.values)
    cases = [
        ("a product of zeros", left, (got + big.astype(f32)).astype(BF16), {"bias": big}),
        ("the unquantized result", left, got, {"unquantized": got * (1 + 1e-7)}),
        ("no finite, nonzero term", zeros, 0 * got, {}),
    ]
    for reason, side, result, options in cases:
        check = Check()
        judged = check_gemm(check, "y", side, right, result, EMULATED, **options)
        assert not check.covers
        with pytest.raises(Unsupported, match=reason):
            skip_if_blind([judged])
    skip_if_blind([check_gemm(check, "y", left, right, got, FAST, unquantized=pair[0] @ pair[1].T)])
    assert "gemm" in check.covers
    with pytest.raises(Mismatch):
        check_gemm(Check(), "y", zeros, right, got, EMULATED)


@pytest.mark.parametrize("mode", [EMULATED, SIXTEEN_BIT], ids=str)
@pytest.mark.parametrize(
    ("dtype", "size"), [(f16, 4000), (f16, 1e-6), (BF16, 1e-39), (BF16, 3e37), (f32, 3e37)], ids=str
)
def test_outputs_may_overflow_or_be_subnormal(pair, mode, dtype, size):
    a, b = ((x * np.sqrt(size)).astype(dtype) for x in pair)
    element = {f16: "fp16", BF16: "bf16", f32: "fp32"}[dtype]
    got = to_numpy(to_torch(a).float() @ to_torch(b).float().t()).astype(dtype)
    assert np.isfinite(got).all() == (size < 1)
    check_gemm(Check(), "y", Operand(a, element), Operand(b, element), got, mode)
    if size == 4000:
        saturated = np.nan_to_num(got)
        with pytest.raises(Mismatch):
            check_gemm(Check(), "y", Operand(a, element), Operand(b, element), saturated, mode)


@pytest.mark.parametrize("mode", [EMULATED, SIXTEEN_BIT], ids=str)
def test_nan_and_infinity_spoil_their_own_rows_and_no_other(pair, mode):
    a, b = (x.astype(BF16) for x in pair)
    a[3, 7], b[5, 9] = np.nan, np.inf
    sides = Operand(a, "bf16"), Operand(b, "bf16")
    got = to_numpy(torch.mm(to_torch(a), to_torch(b).t()))
    assert check_gemm(Check(), "y", *sides, got, mode).blind is None
    for at, value in (
        ((3, 0), 0),
        ((3, 0), np.inf),
        ((0, 5), 1),
        ((0, 0), np.nan),
        ((0, 0), np.inf),
    ):
        wrong = got.copy()
        wrong[at] = value
        with pytest.raises(Mismatch, match=rf"First at \[{at[0]}, {at[1]}\]"):
            check_gemm(Check(), "y", *sides, wrong, mode)


def test_a_second_rounding_before_the_bias_must_be_declared(pair):
    left, right = as_operands(pair, "current")
    bias = np.linspace(-20, 20, 70).astype(BF16)
    got = exact(left, right).astype(BF16) + bias
    check_gemm(Check(), "y", left, right, got, EMULATED, bias=bias, rounds_before_bias=True)
    with pytest.raises(Mismatch):
        check_gemm(Check(), "y", left, right, got, EMULATED, bias=bias)


@pytest.mark.parametrize(
    "sizes", [(0, 3, 8), (3, 0, 8), (3, 4, 0), (0, 50, 8), (50, 50, 0)], ids=str
)
@pytest.mark.parametrize("mode", [EMULATED, FAST], ids=str)
def test_an_empty_gemm_is_blind(sizes, mode):
    m, n, k = sizes
    left, right = (Operand(np.ones((rows, k)), "e4m3") for rows in (m, n))
    assert check_gemm(Check(), "y", left, right, np.zeros((m, n), f32), mode).blind


def test_bad_input_is_named(pair):
    left, right = as_operands(pair, "current")
    with pytest.raises(Mismatch, match=r"y has shape \(70, 40\)"):
        check_gemm(Check(), "y", left, right, exact(right, left), EMULATED)
    with pytest.raises(BadInput, match="rows of 256 by rows of 128"):
        check_gemm(Check(), "y", left, right.part(0, 128), exact(left, right), EMULATED)
    with pytest.raises(BadInput, match="unknown accumulation"):
        Mode("slow")
