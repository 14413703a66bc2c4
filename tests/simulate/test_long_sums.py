"""numerics at the sizes of real models: long sums on a simulated H100, and --model."""

import json
import re

import pytest
from helpers import run_suite

from bitproof.errors import BadInput
from bitproof.faults import all_faults
from bitproof.harness.model_shapes import model_gemms

HOPPER = ("--simulate", "h100", "--recipe", "current")
FAULTS = {fault.name: fault for fault in all_faults()}
LONG = [f"gemm_long/{{}}-current{m}-normal-{k}" for m in ("", "-fast") for k in (4096, 16384)]
CAUGHT_BY = {
    "LongSumsGiveZeros": LONG,
    "LongSumsTooLarge": LONG,
    "LongSumsLoseTheirTail": LONG,
    "WideLayersUnquantized": [f"linear_long/{{}}-current-y-{k}" for k in (4096, 16384)],
    "NeverPromotes": [*LONG[:2], "accumulator/{}-current"],
    "FastKernelDropsAScale": ["schedule/{}-current-fast"],
}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 416,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 96,
}


@pytest.mark.slow
def test_faults_in_long_sums_fail_and_the_sound_kernels_pass(tmp_path):
    wanted = {
        case.format(FAULTS[name].backend): FAULTS[name]
        for name, cases in CAUGHT_BY.items()
        for case in cases
    }
    sound = [f"{check}/bitproof-*" for check in ("gemm_long", "accumulator", "schedule")]
    backends = ",".join(["bitproof", *(FAULTS[name].backend for name in CAUGHT_BY)])
    cases = (f"--case={case}" for case in (*wanted, *sound))
    run = run_suite(tmp_path, *HOPPER, "--backend", backends, *cases)
    for name, fault in wanted.items():
        case = run.case(name)
        assert case.verdict == "failed", name
        assert re.search(fault.says, case.message), case.message
    assert {case.verdict for case in run.report.cases if case.backend == "bitproof"} == {"passed"}

    notes = {case.id: case.notes for case in run.report.cases}
    assert notes["accumulator/bitproof-current"]["promoted"] == "every 128 terms"
    assert notes["accumulator/bitproof-current-fast"] == {
        "fast_accumulator_bits": "14",
        "promoted": "never",
    }
    assert "h100, promoted every 128 terms" in notes["schedule/bitproof-current"]["schedule"]
    assert "h100, not promoted" in notes["schedule/bitproof-current-fast"]["schedule"]
    assert "may lose 7% of a sum of 4096 positive terms" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_sound_kernels_pass_long_sums(tmp_path, seed):
    cases = "--backend", "bitproof", "--case", "gemm_long/*"
    run = run_suite(tmp_path, *HOPPER, *cases, "--seed", seed)
    assert [case.verdict for case in run.report.cases] == ["passed"] * 12, run.output


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def weights(gemms):
    return {(gemm.n, gemm.k) for gemm in gemms if gemm.name == "fprop"}


def test_a_config_gives_the_shapes_of_its_layers(tmp_path):
    folder = folder_with(tmp_path, LLAMA)
    quick = model_gemms(folder, full=False)
    assert weights(quick) == {(64, 64), (32, 64), (416, 64), (64, 416)}
    assert {"fprop-512x416x64", "dgrad-512x64x416", "wgrad-416x64x512"} <= {g.label for g in quick}
    full = model_gemms(f"{folder}/config.json", full=True)
    assert weights(full) - weights(quick) == {(96, 64)}


def test_stacked_experts_and_gpt2_count(tmp_path):
    mixtral = folder_with(tmp_path, LLAMA | {"model_type": "mixtral", "num_local_experts": 2})
    assert (64, 416) in weights(model_gemms(mixtral, full=False))
    gpt2 = folder_with(tmp_path, {"model_type": "gpt2", "n_embd": 48, "n_layer": 1})
    assert (144, 48) in weights(model_gemms(gpt2, full=False))


@pytest.mark.parametrize(
    ("config", "path", "message"),
    [
        (None, "absent", "does not exist"),
        (None, "", "has no config.json"),
        ({"model_type": "no-such-model"}, "", "cannot use its config"),
        ([], "", "cannot use its config"),
    ],
)
def test_a_bad_model_is_named(tmp_path, config, path, message):
    if config is not None:
        folder_with(tmp_path, config)
    with pytest.raises(BadInput, match=message):
        model_gemms(str(tmp_path / path), full=False)


@pytest.mark.slow
def test_the_gemms_of_a_model_are_judged(tmp_path):
    faulty = FAULTS["SplitLosesItsTail"].backend
    folder = folder_with(tmp_path, LLAMA | {"intermediate_size": 1088})
    options = "--model", folder, "--backend", f"bitproof,{faulty}", "--recipe", "block,nvfp4"
    run = run_suite(tmp_path, *options, "--case", "gemm_model/*")
    assert len(run.report.cases) == 2 * 2 * 12
    for case in run.report.cases:
        wrong = case.backend == faulty and case.id.endswith("x1088")
        assert case.verdict == ("failed" if wrong else "passed"), case.id
        assert not wrong or f"--model {folder}" in case.repeat
