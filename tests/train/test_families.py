"""Each family of models loads by default, packs, runs in FP8, and passes `e2e-fp8 --config`."""

import pytest
import torch
from families import FAMILIES, make_family
from helpers import run_suite

from bitproof.train.backend import load_backend
from bitproof.train.config.resolve import load_config
from bitproof.train.data.batches import Batches
from bitproof.train.data.samples import prepare
from bitproof.train.loss import summed_loss
from bitproof.train.model import check_isolation, load_model, logits
from bitproof.train.output.state import UNUSED
from bitproof.train.precision import Precision

# Two blocks have 14 linear layers, or 8 and 4 layers of experts. The very first layer stays in high
# precision, and in Gemma 3 with a tower that one is the tower's.
QUANTIZED = dict.fromkeys(FAMILIES, 13) | {"gemma3_vision": 14}
QUANTIZED |= dict.fromkeys(("qwen3_moe", "mixtral", "gpt_oss"), 11)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pass_in_fp8_is_watched_and_reported_as_it_ran(tmp_path, family):
    config = load_config(make_family(tmp_path, family, flash_attention=True))
    data = prepare(config)
    model = load_model(config, data.tokenizer, None)
    check_isolation(model)
    precision = Precision(config, load_backend("bitproof", torch.device("cpu")), model.train())
    precision.convert()
    batch = Batches(data.train, config, 0, 1, training=True).collate([[0, 1]])
    watcher = precision.watcher(capture=True)
    with watcher.watching():
        summed_loss(logits(model, batch), batch.targets, config).backward()

    precision.require_quantized(watcher)
    uses = precision.uses(watcher)
    in_fp8 = [name for name, use in uses.items() if use.precision == "current"]
    assert len(in_fp8) == QUANTIZED[family]
    assert all(uses[name].backward == 2 * uses[name].forward > 0 for name in in_fp8)
    in_fp8 = [name for name in in_fp8 if ".experts." not in name]
    assert {uses[name].forward for name in in_fp8} == {1}
    unused = {name for name, use in uses.items() if use.precision == UNUSED}
    assert unused == {name for name in uses if "vision_tower" in name}
    assert watcher.captured == {name for name in in_fp8 if ".layers.1." in name}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_suite_passes(tmp_path, family):
    config = make_family(tmp_path, family, max_steps=20, learning_rate=5e-3)
    run = run_suite(tmp_path / "results", "--config", config, suite="e2e-fp8")
    assert run.code == 0, run.output
    not_passed = {case.check for case in run.report.cases if case.verdict != "passed"}
    assert not_passed == {"compiled", "labels"}  # these are for other configs
    (gemms,) = (case for case in run.report.cases if case.check == "quantized_gemms")
    assert gemms.notes["quantized layers"].startswith(f"{QUANTIZED[family]} of")


@pytest.mark.slow
def test_a_gather_that_quantizes_float32_shards_is_named_where_it_is_a_known_finding(tmp_path):
    config = make_family(tmp_path, "llama", max_steps=2)
    options = "--config", config, "--backend=torchao,bitproof", "--case=captured_step/*"
    run = run_suite(tmp_path / "results", *options, suite="e2e-fp8")
    assert run.code == 0, run.output
    assert {case.backend: (case.verdict, case.findings) for case in run.report.cases} == {
        "torchao": ("known", ["torchao-gather-bf16-policy"]),
        "bitproof": ("passed", []),
    }
    assert all(m.error <= m.bound for case in run.report.cases for m in case.measures)
