"""The numerics checks that `nox -s faults` does not reach can fail too, and say how."""

import shlex
import subprocess

import pytest
import torch
from helpers import ENV, ROOT, command, run_suite
from safetensors.torch import load_file, save_file

from bitproof.cli import main

CASTS, QUANTIZERS, LAYERS = (
    f"bitproof.faults.{name}:" for name in ("casts", "quantizers", "layers")
)
# fault, check, the rest of the case's id, and what the failure must say
CAUGHT = [
    (CASTS + "CastThroughHalf", "cast_every_fp32", "e4m3-0x30000000", "differ"),
    (QUANTIZERS + "SignedAmax", "tensor", "block-weight", "wrong code or scale"),
    (QUANTIZERS + "SkipsNaN", "quantize", "mxfp8.e4m3.rceil-nan-bf16", "expected 0xFF (nan)"),
    ("planted:TruncatingCast", "golden", "cast", "differ"),
    ("planted:WrongPastOneWave", "large", "current.e4m3", "First at [2048, "),
    (LAYERS + "PlainWhenCompiled", "compiled", "block", "too close"),
]


def case_id(fault, check, rest):
    return f"{check}/{fault}-{rest}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    save_file({"weight": -torch.rand(8, 8) + 0.1}, folder / "model.safetensors")
    cases = [f"--case={case_id(*row[:3])}" for row in CAUGHT]
    backends = ",".join(row[0] for row in CAUGHT)
    golden = ROOT / "tests/data/vectors-v1/cast"
    files = ("--tensors", folder / "model.safetensors", "--golden", golden)
    return run_suite(folder, "--backend", backends, "--level", "full", *files, *cases)


@pytest.mark.parametrize("row", CAUGHT, ids=[f"{row[0]}-{row[1]}" for row in CAUGHT])
def test_fault_is_caught(run, row):
    case = run.case(case_id(*row[:3]))
    assert case.verdict == "failed", case.message
    assert row[3] in case.message
    assert run.code == 1


def test_a_failure_repeats_with_its_command(run, tmp_path):
    case = run.case(case_id(*CAUGHT[1][:3]))
    again = run_suite(tmp_path, *shlex.split(case.repeat)[3:])
    assert [(c.id, c.message, c.digest) for c in again.report.cases] == [
        (case.id, case.message, case.digest)
    ]


@pytest.mark.parametrize("row", [CAUGHT[0][:3], CAUGHT[2][:3]])
def test_a_failure_saves_its_smallest_input(run, row):
    folder = run.folder / run.case(case_id(*row)).vector
    (x,) = load_file(folder / "inputs.safetensors").values()
    assert x.numel() == 1
    assert main(["verify", str(folder), "--backend", "bitproof"]) == 0
    faulty = command("verify", folder, "--backend", row[0])
    assert subprocess.run(faulty, env=ENV, capture_output=True).returncode == 1


def test_narrow_tensor_cores_are_measured_and_pass(tmp_path):
    backend = ("--backend", "planted:FourteenBitTensorCores", "--recipe", "current")
    cases = (f"--case={name}/*" for name in ("gemm_[ebn]*", "accumulator", "schedule"))
    run = run_suite(tmp_path, *backend, "--require", "native", *cases)
    assert run.code == 0, run.output
    assert {case.arithmetic for case in run.report.cases} == {"native"}
    assert "14-bit sums" in run.output
    assert "bits match the tensor cores of h100, not promoted" in run.output


def test_a_layer_may_keep_its_weight_codes_between_micro_batches(tmp_path):
    backends = "planted:KeepsWeightCodes,planted:KeepsWeightCodesUntilZeroGrad"
    others = "not (cast or quantize or gemm or shape or layernorm or traced)"
    run = run_suite(tmp_path, "--backend", backends, "--recipe", "delayed", "-k", others)
    assert run.code == 0, run.output
    micro_batches = [case for case in run.report.cases if case.check == "micro_batches"]
    assert [case.notes.keys() for case in micro_batches] == [{"weight"}] * 2


@pytest.mark.long
def test_a_layer_that_is_not_traced_does_not_pass_as_traced(tmp_path):
    run = run_suite(tmp_path, "--backend=planted:LeftEager,bitproof", "--case=traced/*-delayed")
    assert [case.verdict for case in run.report.cases] == ["skipped", "passed"]
    assert "ran eagerly" in run.report.cases[0].message
