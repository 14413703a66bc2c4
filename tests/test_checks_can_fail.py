"""Every check of the numerics suite catches a planted fault, for the right reason."""

import re
import shlex
import subprocess

import pytest
import torch
from helpers import ENV, ROOT, command, run_suite
from safetensors.torch import load_file, save_file

from bitproof.cli import main

# fault, check, the rest of the case's id, and what the failure must say
CAUGHT = [
    ("TruncatingCast", "cast_every_value", "e2m1-fp16", "expected 0x01 (0.5), got 0x00 (0)"),
    ("BareCast", "cast_every_value", "e5m2-bf16", "expected 0x7B (57344), got 0x7C (inf)"),
    ("CastThroughHalf", "cast_fp32_edges", "e4m3", "differ"),
    ("CastThroughHalf", "cast_every_fp32", "e4m3-0x30000000", "differ"),
    ("NeverStochastic", "stochastic_cast", "e4m3", "share rounded away"),
    ("NeverStochastic", "stochastic_bias", "nvfp4-columnwise", "share rounded away"),
    ("NeverStochastic", "stochastic_layer", "nvfp4", "mean dgrad"),
    ("SameSeedEachCall", "stochastic_fresh_bits", "nvfp4", "between two calls"),
    ("SameBitsEachRow", "stochastic_fresh_bits", "nvfp4", "within the rowwise copy"),
    ("SignedAmax", "quantize", "current.e4m3-negative-fp32", "scale_inv of block [0, 0]"),
    ("SignedAmax", "tensor", "block-weight", "wrong code or scale"),
    ("TruncatingCast", "golden", "cast", "differ"),
    ("ProductRoundedToBf16", "quantize", "current.e4m3-normal-bf16", "code: expected"),
    ("SkipsNaN", "quantize", "mxfp8.e4m3.rceil-nan-bf16", "block [0, 1]: expected 0xFF (nan)"),
    ("IgnoresStrides", "shape", "nvfp4-transposed", "wrong code or scale"),
    ("WrongPastOneWave", "large", "current.e4m3", "First at [2048, "),
    ("ScaleByBareShift", "dequantize", "mxfp8.e4m3.rceil", "First at [0, "),
    ("IgnoresMargin", "delayed_update", "delayed.e4m3-3-2-most_recent", "scale after step 0"),
    ("UninitialisedPadding", "scale_layout", "nvfp4-3x4", "expected 0x00, got 0xFF"),
    ("ReshapedScales", "scale_layout", "block-130x6", "transpose_scales"),
    ("NarrowAccumulator", "accumulator", "mxfp8", "keeps 8 bits"),
    ("NarrowAccumulator", "gemm_exact", "block-aligned-fprop", "fp32 product"),
    ("NarrowAccumulator", "gemm_bounded", "nvfp4-bf16-wgrad", "out of bounds"),
    ("Unquantized", "linear", "current-bf16-bias", "too close"),
    ("WrongGradientFormat", "linear", "current-fp32-bias", "step 0: dgrad"),
    ("StaleWeights", "linear", "mxfp8-bf16-no_bias", "step 2: y"),
    ("GradientCountedTwice", "linear", "nvfp4-bf16-bias", "step 0: wgrad"),
    ("ZeroGradient", "transformer_engine_limits", "block-Linear", "bgrad: 1 is over"),
    ("QuantizesEachSequenceApart", "linear_leading_dims", "current-square", "step 0"),
    ("WrongNormEpsilon", "layernorm_linear", "block-RMSNorm-bf16", "step 2"),
    ("OverwritesGradients", "gradient_accumulation", "rowwise", "wgrad"),
    ("UpdatesOnEveryForward", "recompute", "delayed-non_reentrant", "differ"),
    ("ScaleNotSaved", "state_dict", "delayed", "step 0: y"),
    ("PlainUnderAutocast", "autocast", "block", "too close"),
    ("PlainWhenCompiled", "compiled", "block", "too close"),
]


def case_id(fault, check, rest):
    return f"{check}/planted:{fault}-{rest}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    save_file({"weight": -torch.rand(8, 8) + 0.1}, folder / "model.safetensors")
    cases = [f"--case={case_id(*row[:3])}" for row in CAUGHT]
    backends = ",".join(f"planted:{row[0]}" for row in CAUGHT)
    golden = ROOT / "tests/data/vectors-v1/cast"
    files = ("--tensors", folder / "model.safetensors", "--golden", golden)
    return run_suite(folder, "--backend", backends, "--level", "full", *files, *cases)


@pytest.mark.parametrize("row", CAUGHT, ids=[f"{row[0]}-{row[1]}" for row in CAUGHT])
def test_fault_is_caught(run, row):
    case = run.case(case_id(*row[:3]))
    assert case.verdict == "failed", case.message
    assert row[3] in case.message
    assert run.code == 1


def test_no_check_is_without_a_fault():
    source = "".join(path.read_text() for path in (ROOT / "suites/numerics").glob("test_*.py"))
    checks = set(re.findall(r"^def test_(\w+)", source, re.MULTILINE)) - {"available"}
    assert checks == {row[1] for row in CAUGHT}


def test_a_failure_repeats_with_its_command(run, tmp_path):
    case = run.case(case_id("SignedAmax", "tensor", "block-weight"))
    again = run_suite(tmp_path, *shlex.split(case.repeat)[3:])
    assert [(c.id, c.message, c.digest) for c in again.report.cases] == [
        (case.id, case.message, case.digest)
    ]


@pytest.mark.parametrize(
    ("row", "size"),
    [(("SkipsNaN", "quantize", "mxfp8.e4m3.rceil-nan-bf16"), 1), (CAUGHT[2][:3], 1)],
)
def test_a_failure_saves_its_smallest_input(run, row, size):
    folder = run.folder / run.case(case_id(*row)).vector
    (x,) = load_file(folder / "inputs.safetensors").values()
    assert x.numel() == size
    assert main(["verify", str(folder), "--backend", "bitproof"]) == 0
    faulty = command("verify", folder, "--backend", f"planted:{row[0]}")
    assert subprocess.run(faulty, env=ENV, capture_output=True).returncode == 1


def test_narrow_tensor_cores_are_measured_and_pass(tmp_path):
    backend = ("--backend", "planted:FourteenBitTensorCores", "--recipe", "current")
    run = run_suite(tmp_path, *backend, "--require", "native", "--case=gemm*", "--case=accum*")
    assert run.code == 0, run.output
    assert {case.arithmetic for case in run.report.cases} == {"native"}
    assert "14-bit sums" in run.output
