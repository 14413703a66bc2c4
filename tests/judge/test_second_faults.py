"""A second fault in the case of a known finding fails, on real ranks."""

import pytest
from helpers import ENV, run_suite

# Python imports this at its start, and so does every rank.
SPOILS_TORCHAO = """
from bitproof.audit.imports import after_import

def spoil():
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Weight

    real = Weight.fsdp_post_all_gather
    Weight.fsdp_post_all_gather = lambda own, codes, scales, dtype, **kwargs: real(
        own, codes, (scales[0] * (1.05 if dtype.itemsize == 2 else 1),), dtype, **kwargs
    )

after_import("torchao.float8", spoil)
"""
# Only the GEMMs without fast accumulation, which are those of the backward pass.
SPOILS_GEMMS = """
from bitproof.audit.imports import after_import

def spoil():
    from torchao.float8 import float8_ops as ops

    real = ops.addmm_float8_unwrapped
    ops.addmm_float8_unwrapped = lambda *args, **kwargs: real(*args, **kwargs) * (
        1 if kwargs.get("use_fast_accum") else 1.02
    )

after_import("torchao.float8", spoil)
"""


def verdicts(results, suite, *arguments, cases, env=ENV):
    chosen = (f"--case={case}" for case in cases)
    run = run_suite(results, *arguments, *chosen, suite=suite, env=env)
    assert len(run.report.cases) >= len(cases), run.output
    return {case.id: case.verdict for case in run.report.cases}


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "cases"),
    [
        ("never_clips", ["dtype_and_magnitude/*16", "dtype_and_magnitude/*_fp32", "*-one_twice"]),
        ("doubles_the_norm", ["dtype_and_magnitude/*-bf16", "many_elements/*", "norm_as_number/*"]),
    ],
)
def test_beside_torchs_norm(tmp_path, function, cases):
    arguments = "--backend", f"second_faults:{function}", "--ranks", 2
    assert set(verdicts(tmp_path, "grad-norm", *arguments, cases=cases).values()) == {"failed"}


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", [False, True])
def test_beside_torchaos_cast_of_the_float32_shard(tmp_path, spoiled):
    (tmp_path / "sitecustomize.py").write_text(SPOILS_TORCHAO * spoiled)
    cases = "fsdp/torchao-current-bf16-2ranks", "combination/torchao-current-gather+mixed-2ranks"
    arguments = "--backend", "torchao", "--recipe", "current", "--ranks", 2
    env = ENV | {"PYTHONPATH": str(tmp_path)}
    found = verdicts(tmp_path, "all-gather", *arguments, cases=cases, env=env)
    assert set(found.values()) == {"failed" if spoiled else "known"}


@pytest.mark.long
def test_one_rank_passes_with_fsdp2s_doubled_factor_as_a_finding(tmp_path):
    run = run_suite(tmp_path, "--backend", "bitproof", "--ranks", 1, suite="all-gather")
    assert run.code == 0, run.output
    known = {name for case in run.report.cases for name in case.findings}
    assert known == {
        f"torch-fsdp2-{own}" for own in ("divides-twice", "loses-a-call", "idle-group")
    }
    assert run_suite(tmp_path, "--ranks", 1, suite="grad-norm").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", [False, True])
def test_beside_torchaos_roundings_to_bf16(tmp_path, spoiled):
    (tmp_path / "sitecustomize.py").write_text(SPOILS_GEMMS * spoiled)
    cases = "gemm_any_scale/torchao-rowwise-wgrad", "layernorm_linear/torchao-rowwise-*-fp32"
    arguments = "--backend", "torchao", "--recipe", "rowwise", "--simulate", "h100"
    env = ENV | {"PYTHONPATH": str(tmp_path)}
    found = verdicts(tmp_path, "numerics", *arguments, cases=cases, env=env)
    assert set(found.values()) == {"failed" if spoiled else "known"}
