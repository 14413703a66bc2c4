"""Known findings are real, and excuse no more than themselves."""

import re
import traceback
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from clipping import check_norm, coarsest
from helpers import ROOT
from ranks import on_ranks

from bitproof import oracle, simulate
from bitproof.backends import Unsupported
from bitproof.errors import BadInput
from bitproof.faults.quantizers import SkipsNaN
from bitproof.formats import E4M3
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.findings import findings_for, with_own
from bitproof.judge.gemm import check_gemm
from bitproof.judge.quantizer import check_cast, check_quantized, check_quantizer
from bitproof.judge.results import Case
from bitproof.judge.verdicts import conclude
from bitproof.oracle.modes import Mode
from bitproof.oracle.operand import Operand
from bitproof.recipes import MXScaling
from bitproof.stored.findings import read_findings, stock_findings

TORCHAO = findings_for(stock_findings(), "torchao", "cpu")
OWN = (ROOT / "examples/my_findings.toml").read_text()


def failing_line(reproducer, simulated):
    try:
        with simulate.installed("h100") if simulated else nullcontext():
            exec(compile(reproducer, "reproducer", "exec"), {})
    except (AssertionError, AttributeError, RuntimeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        return next(frame.lineno for frame in frames if frame.filename == "reproducer")
    return None


@pytest.mark.parametrize(
    "finding",
    [
        pytest.param(f, id=f.id, marks=[pytest.mark.xla] * (f.backend == "torch_xla"))
        for f in stock_findings()
        if f.applies_on("cpu") or f.devices == ["xla:cpu"]
        if f.backend != "torch" or f.lists(torch.__version__)
        if f.package not in ("deepspeed", "megatron-core")  # tests/stacks runs those
    ],
)
def test_the_reproducer_fails_on_its_last_line(finding):
    assert "bitproof" not in finding.reproducer
    simulated = "simulated" in (finding.arithmetic or ())
    lines = on_ranks(finding.ranks, failing_line, finding.reproducer, simulated)
    assert set(lines) - {None} == {len(finding.reproducer.splitlines())}


@pytest.mark.parametrize(
    ("case", "symptom"),
    [
        ("nonfinite/torch-meshes-uneven-8ranks-nan-pinf", "That is the maximum of other elements"),
        (
            "gather_special/torchao-current-nan-8ranks",
            "Its scale is that of the elements that are not NaN",
        ),
        (
            "fsdp/torchao-current-uneven-3ranks",
            "rank 2: RuntimeError: setStorage: sizes [64, 160] are out of bounds for storage of "
            "size 9600\nranks 0, 1: left waiting",
        ),
    ],
)
def test_faults_between_ranks_are_known_under_nccl_too(case, symptom):
    findings = findings_for(stock_findings(), re.search(r"/(\w+)", case)[1], "cuda")
    assert conclude(Case(id=case), Check(), Mismatch(symptom), findings).verdict == "known"


@pytest.mark.parametrize(("platform", "verdict"), [("CPU", "known"), ("TPU", "failed")])
def test_a_fault_of_xlas_cpu_excuses_no_tpu(platform, verdict, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", platform)
    findings = findings_for(stock_findings(), "torch_xla", "xla")
    assert "xla-norm-range" in {finding.id for finding in findings}
    case = Case(id="cast_fp32_edges/torch_xla-e4m3")
    x = np.array([1.0625001, 3], np.float32)
    for gain, expected in ((1, verdict), (2, "failed")):
        check = Check(keep_going=True)
        check_cast(check, x, oracle.cast(x.astype(np.float16) * [1, gain], E4M3), E4M3)
        assert conclude(case, check, None, findings).verdict == expected


def test_a_fix_upstream_is_good_news():
    check = Check()
    check.at_most("codes", 0, 0)
    case = conclude(Case(id="quantize/torchao-mxfp8.e4m3.rceil-tiny-fp32"), check, None, TORCHAO)
    assert (case.verdict, case.gone) == ("passed", ["torchao-mx-smallest-scale"])


@pytest.mark.parametrize(("error", "verdict"), [(0.003, "known"), (0.5, "failed")])
def test_a_finding_excuses_no_error_past_its_limit(error, verdict):
    check = Check(keep_going=True)
    check_norm(check, 1 + error, 1, coarsest([oracle.BF16]))
    case = Case(id="dtype_and_magnitude/torch-meshes-fsdp-2ranks-bf16", backend="torch")
    case = conclude(case, check, None, findings_for(stock_findings(), "torch", "cpu"))
    assert (case.verdict, case.error, case.covers) == (verdict, pytest.approx(error), [])
    assert f"{error} is over the bound" in (case.symptom or case.message)


def test_transformer_engines_mx_fault_is_excused_in_blocks_with_a_nan():
    """The planted fault imitates it, since the library itself needs a GPU."""
    findings = findings_for(stock_findings(), "transformer_engine", "cuda")
    backend = BackendUnderTest("te", SkipsNaN(), torch.device("cpu"), findings)
    x = np.ones((2, 64), np.float32)
    x[1, 0] = np.nan
    check = Check()
    check_quantizer(check, backend, x, MXScaling())
    assert (check.findings, check.measures["rowwise"].error) == ({"te-mx-amax-skips-nan"}, 32)


def test_transformer_engines_lost_sign_is_excused_only_for_zeros():
    findings = findings_for(stock_findings(), "transformer_engine", "cuda")
    x = np.ones((1, 32), np.float32)
    x[0, :2] = -0.0, -1
    got = oracle.quantize(x + np.float32(0), MXScaling())
    check = Check()
    check_quantized(check, x, got, findings=findings)
    assert check.findings == {"te-mx-negative-zero"}
    with pytest.raises(Mismatch, match=r"First at \[0, 1\]"):
        check_quantized(Check(), x, oracle.quantize(abs(x), MXScaling()), findings=findings)


@pytest.mark.parametrize(
    ("gain", "arithmetic", "verdict"),
    [(1, "simulated", "known"), (1, "emulated", "failed"), (1.01, "simulated", "failed")],
)
def test_a_rounding_to_bf16_is_excused_only_on_tensor_cores(gain, arithmetic, verdict):
    x = np.random.default_rng(0).standard_normal((32, 256), np.float32)
    side = Operand.of(oracle.quantize(x, "rowwise"))
    got = (gain * side.exact() @ side.exact().T).astype(oracle.BF16).astype(np.float32)
    check = Check(keep_going=True)
    check_gemm(check, "product", side, side, got, Mode("promoted", "h100"))
    case = Case(id="gemm_bounded/torchao-rowwise-fp32-fprop", arithmetic=arithmetic)
    assert conclude(case, check, None, TORCHAO).verdict == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "known"), (1.02, "failed")])
def test_two_roundings_are_excused_and_a_wrong_gain_beside_them_is_not(gain, verdict):
    x = np.random.default_rng(0).standard_normal((32, 256), np.float32)
    side = Operand.of(oracle.quantize(x, "rowwise"))
    side = replace(side, scale=side.scale * 1.37)
    sums = (side.values.astype(np.float64) @ side.values.T).astype(oracle.BF16).astype(np.float64)
    got = (gain * sums * side.scale * side.scale.T).astype(oracle.BF16)
    check = Check(keep_going=True)
    check_gemm(check, "product", side, side, got, Mode())
    case = Case(id="gemm_any_scale/torchao-rowwise-fprop", arithmetic="simulated")
    assert conclude(case, check, None, TORCHAO).verdict == verdict


@pytest.mark.parametrize("finding", stock_findings(), ids=lambda finding: finding.id)
def test_no_finding_excuses_an_unrelated_fault_in_its_own_case(finding):
    """Each usual failure of a suite, at a size that no cause explains."""
    x, check = np.linspace(1, 2, 64, dtype=np.float32).reshape(2, 32), Check(keep_going=True)
    side = Operand(x, "fp32")
    check_gemm(check, "product", side, side, (3 * x @ x.T).astype(oracle.BF16), Mode())
    check_cast(check, x, oracle.cast(3 * x, E4M3), E4M3)
    for recipe in ("current", "block", "mxfp8", "nvfp4", "mxfp4"):
        check_quantized(check, x, oracle.quantize(4 * x, recipe), findings=[finding])
    for norm in (0, 3, np.inf, np.nan):
        check_norm(check, norm, 1.0, coarsest([np.float16]))
    assert len(check.mismatches) == 11
    case = Case(id=re.sub(r"\[(.).*?\]", r"\1", finding.cases[0]), backend=finding.backend)
    case.arithmetic = (finding.arithmetic or [None])[0]
    assert finding.expects(case.id)
    for mismatch in check.mismatches:
        assert conclude(case, Check(), mismatch, [finding]).verdict == "failed"


def test_another_error_in_an_expected_case_is_not_excused():
    case = conclude(Case(id="autocast/torchao-mxfp8"), Check(), Mismatch("y is wrong"), TORCHAO)
    assert (case.verdict, case.message) == ("failed", "y is wrong")


def test_a_fault_outside_the_trigger_is_not_excused():
    backend = BackendUnderTest("other", SkipsNaN(), torch.device("cpu"), TORCHAO)
    x = np.full((2, 32), 2.0**-120, np.float32)
    x[1, 0] = np.nan
    with pytest.raises(Mismatch, match=r"First at \[1, 0\]"):
        check_quantizer(Check(), backend, x, MXScaling())


def test_a_case_that_compares_nothing_is_an_error():
    assert conclude(Case(id="empty/case"), Check(), None, []).verdict == "error"


def own(tmp_path, text, **options):
    (tmp_path / "own.toml").write_text(text, **options)
    return read_findings(tmp_path / "own.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert own(tmp_path, f"\n{OWN}\n\n", encoding=encoding, newline="\r\n") == own(tmp_path, OWN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            OWN.replace("message", "mesage"),
            "finding 1: unknown key 'mesage'. Did you mean 'message'",
        ),
        (OWN.replace("[[finding]]", "[[findings]]"), "Did you mean 'finding'"),
        (OWN.replace("[[finding]]", "[finding]"), "must start with [[finding]]"),
        (OWN.replace("message =", "#"), "either a message or a trigger"),
        (OWN.replace("message =", "trigger ="), "unknown trigger"),
        (OWN.replace("summary =", "#"), "summary: Field required"),
        (OWN.replace("relative", "("), "not a regular expression"),
        (OWN.replace("my_clipping:clip", "torchoa"), "Did you mean 'torchao'"),
        (OWN.replace("version = 1", "version = 2"), "schema_version is 2"),
        (OWN.replace("version = 1", 'version = "1"'), "schema_version is in quotes"),
        (OWN.replace("id =", "id\u00a0="), r"id\xa0="),
        (OWN + 'versions = "==1"', "versions needs a package"),
        (OWN + 'package = "torch"\nversions = "two"', "Invalid specifier"),
        (OWN + OWN.partition("\n")[2], "is used twice"),
        (OWN + "fatal", "line 9|end of document"),
        ("a = " + "[" * 10**5, "nest"),
        ("#" * 2**21, "over the limit of 1 MB"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=re.escape(message).replace(r"\|", "|")):
        own(tmp_path, text)


@pytest.mark.parametrize(
    ("more", "backend", "applies"),
    [
        ("", "my_clipping:clip", True),
        ("", "torch", False),
        ('devices = "cuda"', "my_clipping:clip", False),
        ('package = "torch"\nversions = ">=2"', "my_clipping:clip", True),
        ('package = "torch"\nversions = "<2"', "my_clipping:clip", False),
    ],
)
def test_an_own_finding_applies_where_it_says(tmp_path, more, backend, applies):
    found = own(tmp_path, OWN + more)
    assert with_own(TORCHAO, found, backend, "cpu") == found * applies + TORCHAO


def test_a_skip_is_never_taken_for_a_finding(tmp_path):
    case = Case(id="layout/x-plain_among_shards-2ranks-p2")
    skip = Unsupported("no relative error of the norm here")
    assert conclude(case, Check(), skip, own(tmp_path, OWN)).verdict == "skipped"
