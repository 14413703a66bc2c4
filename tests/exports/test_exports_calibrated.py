"""Calibrated exports pass if the model still computes the same, and fail by name if it does not."""

import csv
import runpy
import shutil

import pytest
import torch
from exporting import (
    assert_named,
    assert_sound,
    by_modelopt,
    by_transformers,
    config_of,
    failures,
    judge,
    make_original,
    tensors_of,
)
from helpers import SHARED

from bitproof import oracle
from bitproof.cli import main
from bitproof.exports import rounding, settings
from bitproof.formats import E2M1, E4M3, E5M2

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 32}
READERS = {
    "input_layernorm": ("q_proj", "k_proj", "v_proj"),
    "post_attention_layernorm": ("gate_proj", "up_proj", "mlp.gate"),
}
ROWS = {"v_proj": "o_proj", "up_proj": "down_proj"}


def changed(tmp_path, original, change):
    """The export of the original, after `change` has altered its tensors in float32."""
    with tensors_of(moved := shutil.copytree(original, tmp_path / "moved")) as tensors:
        wide = {key: x.float() for key, x in tensors.items()}
        change(wide)
        tensors |= {key: x.bfloat16() for key, x in wide.items()}
    return by_transformers(moved, tmp_path / "export")


def in_layer(tensors, layer, name, kind="weight"):
    return [key for key in tensors if f"layers.{layer}." in key and key.endswith(f"{name}.{kind}")]


def smooth(tensors, layers, skipped=(), offset=0):
    """As AWQ does, with factors from 1/2 to 2. The `skipped` tensors are left as they were."""
    before = {key: tensors[key].clone() for key in skipped}
    for layer in range(layers):
        for source, readers in (READERS | {key: [name] for key, name in ROWS.items()}).items():
            factors = torch.exp2(2 * torch.rand(128) - 1)
            for key in in_layer(tensors, layer, source) + in_layer(tensors, layer, source, "bias"):
                x = tensors[key]
                tensors[key] = (
                    x / factors[:, None] if x.ndim == 2 else (x + offset) / factors - offset
                )
            for key in (key for name in readers for key in in_layer(tensors, layer, name)):
                tensors[key] *= factors
    tensors |= before


def test_smoothing_must_be_an_identity(tmp_path):
    original = make_original(
        tmp_path / "original", num_hidden_layers=8, attention_bias=True, **SIZES
    )
    with tensors_of(original) as tensors:
        for key in (key for key in tensors if key.endswith("bias")):
            tensors[key].normal_(std=0.2)
    sound = changed(tmp_path / "sound", original, lambda tensors: smooth(tensors, 8))
    assert_sound(judge(sound, original, tmp_path), weights=56)
    layer = "model.layers.{}.{}".format
    skipped = layer(0, "self_attn.k_proj.weight"), layer(1, "self_attn.v_proj.bias")

    def change(tensors):
        smooth(tensors, 8, skipped)
        tensors[layer(2, "mlp.down_proj.weight")] *= 2
        for kind in ("weight", "bias"):
            tensors[layer(3, f"self_attn.o_proj.{kind}")][5] *= 2
            tensors[layer(4, f"self_attn.k_proj.{kind}")][::2] *= 4
        tensors[layer(5, "mlp.gate_proj.weight")] = tensors[layer(6, "mlp.gate_proj.weight")]
        tensors[layer(6, "self_attn.o_proj.bias")] *= 2
        tensors["model.norm.weight"] *= 1.5

    run = judge(changed(tmp_path / "broken", original, change), original, tmp_path)
    assert_named(
        run,
        f"{skipped[0]}: its input has changed, and its columns do not make up for that",
        f"{layer(1, 'self_attn.v_proj.weight')}: the bias is not scaled",
        f"{layer(2, 'mlp.down_proj.weight')}: a scale is wrong by one factor",
        f"{layer(3, 'self_attn.o_proj.weight')}: its rows are scaled",
        f"{layer(4, 'self_attn.k_proj.weight')}: it changes what the block computes",
        f"{layer(5, 'mlp.gate_proj.weight')}: it is farther from its original",
        f"{layer(6, 'self_attn.o_proj.bias')}: the bias is not scaled",
        "model.norm.weight: it is not quantized, and has changed",
    )
    assert "See model.layers.2.mlp.down_proj" in run.case("block/model.layers.2").message
    assert main(["report", str(tmp_path)]) == 0
    assert "block that failed" in (tmp_path / "report.html").read_text()


def test_it_must_reach_the_router_and_every_expert(tmp_path):
    sizes = SIZES | {"moe_intermediate_size": 128, "num_experts": 32}
    original = make_original(tmp_path / "original", "qwen3_moe", **sizes)
    skipped = ["model.layers.0.mlp.gate.weight", "model.layers.1.mlp.experts.9.gate_proj.weight"]
    with tensors_of(original) as tensors:
        tensors["model.layers.1.mlp.gate.weight"][9] = 0  # no token ever chooses this expert

    def change(tensors):
        smooth(tensors, 2, skipped)
        tensors["model.layers.1.mlp.experts.20.down_proj.weight"] *= 1.1

    assert_named(
        judge(changed(tmp_path, original, change), original, tmp_path),
        *(f"{key}: its input has changed" for key in skipped),
        "model.layers.1.mlp.experts.20.down_proj.weight: a scale is wrong by one factor",
    )


def test_a_rotation_must_reach_every_weight(tmp_path):
    original = make_original(tmp_path / "original", tie_word_embeddings=False, **SIZES)
    skipped = "model.layers.0.mlp.down_proj.weight", "model.layers.1.self_attn.q_proj.weight"

    def change(tensors):
        rotation = torch.linalg.qr(torch.randn(128, 128))[0]
        for key, x in tensors.items():
            if x.ndim == 2 and key not in skipped:
                tensors[key] = rotation.T @ x if "o_proj" in key or "down" in key else x @ rotation

    run = judge(changed(tmp_path, original, change), original, tmp_path)
    assert_named(run, *(f"{key}: its" for key in skipped))


@pytest.mark.parametrize(
    ("noise", "weights", "wrong"), [(0.015, 14, 0), (0.06, 14, 14), (0.015, 1, 1)]
)
def test_weights_may_move_if_all_do_and_none_is_worse_for_it(tmp_path, noise, weights, wrong):
    original = make_original(tmp_path / "original", **SIZES)

    def change(tensors):
        for key in [key for key in tensors if "_proj" in key][:weights]:
            tensors[key] *= 1 + noise * torch.randn(128, 128)

    export = changed(tmp_path, original, change)
    (export / "recipe.yaml").write_text("stage:\n  modifiers:\n    GPTQModifier: {}\n")
    run = judge(export, original, tmp_path)
    assert (run.code, len(failures(run))) == (bool(wrong), wrong)


def test_a_model_that_cannot_be_run_is_not_green_and_can_still_fail(tmp_path):
    original = make_original(tmp_path / "original", **SIZES)
    with config_of(original) as config:
        config["model_type"] = "its_own"
    export = changed(tmp_path, original, lambda tensors: smooth(tensors, 2))
    run = judge(export, original, tmp_path)
    assert run.code == 3
    assert "has no model of type 'its_own'" in run.report.cause
    with tensors_of(export) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] *= torch.inf
    assert judge(export, original, tmp_path).code == 1


def test_the_values_of_static_scales_are_judged(tmp_path):
    original = make_original(tmp_path / "original", "qwen3_moe")
    export = by_modelopt(original, tmp_path / "export", "FP8_DEFAULT_CFG")
    faults = {
        "model.layers.0.self_attn.o_proj.input_scale": (1 / 16, "the scale clips"),
        "model.layers.0.mlp.experts.3.down_proj.input_scale": (1e6, "the scale flushes"),
        "model.layers.1.mlp.experts.2.up_proj.input_scale": (1e-38, "the scale is too small"),
    }
    with tensors_of(export) as tensors:
        for key, (factor, _) in faults.items():
            tensors[key] *= factor
        tensors["model.layers.1.self_attn.q_proj.input_scale"] *= 8  # FP8 has room for that
    run = judge(export, original, tmp_path)
    assert_named(run, *(f"{key}: {says}" for key, (_, says) in faults.items()))


LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("export", "original", "differs"),
    [
        ({"rms_norm_eps": 1e-6, "use_cache": False, "a_tools_note": 1}, {}, None),
        (
            {"rope_theta": 5e5},
            {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}},
            None,
        ),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, {"rope_parameters": YARN}, None),
        ({}, {"rope_theta": 5e5}, "rope_theta"),
        ({}, {"rope_scaling": YARN}, "factor"),
        ({}, {"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"attention_bias": True}, {}, "attention_bias"),
        ({"model_type": "gemma"}, {}, "model_type"),
    ],
)
def test_configs_are_compared_as_a_loader_resolves_them(export, original, differs):
    found, doubt = settings.differences(LLAMA | export, LLAMA | original)
    assert not doubt
    assert any(differs in line for line in found) if differs else found == []


def test_a_key_whose_default_is_unknown_is_not_judged():
    own = {"model_type": "its_own", "width": 8}
    assert "only one config has window" in settings.differences(own, own | {"window": 4})[1]
    assert settings.differences(own | {"width": 9}, own | {"window": 4})[0]


@pytest.mark.parametrize("fmt", [E2M1, E4M3, E5M2], ids=str)
def test_the_baseline_rounds_as_the_oracle_does(fmt):
    x = torch.randn(4096).bfloat16().float() * torch.exp2(torch.randint(-20, 20, (4096,)))
    want = oracle.decode(oracle.cast(x.numpy(), fmt), fmt)
    assert rounding.nearest(x, fmt).tolist() == want.tolist()


CAUSES = {
    "C01": "experts.2.down_proj.input_scale: the scale is too small to be inverted",
    "C02": "k_scale is missing, so a server takes 1",
    "C03": "its columns are scaled by other factors than its input",
    "C04": "experts.1.gate_proj.weight: its input has changed",
    "C05": "a server fuses it with another weight, under one tensor scale",
    "C06": "rope_parameters.factor = None",
    "C07": "embed_tokens.weight: it is not quantized, and has changed",
    "C08": "eh_proj.weight: the config says FP8",
    "C09": "o_proj.weight: it is left beside its quantized form",
}


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    if not (SHARED / "exports").is_dir():
        pytest.skip("the outside exports are absent (../shared/exports)")
    folder = tmp_path_factory.mktemp("outside")
    runpy.run_path(SHARED / "exports/make.py")["main"](SHARED / "checkpoints", folder)
    rows = csv.DictReader((SHARED / "exports/cases.tsv").read_text().splitlines(), delimiter="\t")
    return folder, {row["id"]: int(row["right exit"]) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize("case", [f"C{number:02}" for number in range(1, 19)])
def test_faults_from_public_reports_and_their_controls(outside, case, tmp_path):
    folder, codes = outside
    run = judge(folder / case / "quantized", folder / case / "original", tmp_path)
    assert run.code == codes[case], run.output
    if case in CAUSES:
        assert any(CAUSES[case] in own.message for own in run.report.cases if own.failed)
    else:
        assert_sound(run)
