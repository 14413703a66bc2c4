"""The checkpoint suite, on what real exporters write and on broken copies of that."""

import csv
import json
import shutil

import pytest
import torch
from exporting import (
    as_gpt_oss,
    assert_named,
    assert_sound,
    by_compressed_tensors,
    by_modelopt,
    by_transformers,
    config_of,
    failures,
    judge,
    make_original,
    tensors_of,
)
from helpers import SHARED

from bitproof.cli import main
from bitproof.errors import BadInput
from bitproof.judge.check import Mismatch
from bitproof.stored.checkpoint.export import Export

OUTSIDE = SHARED / "checkpoints"
SHORT_EDGES = {"hidden_size": 160, "intermediate_size": 192}


def outside_cases():
    if not OUTSIDE.is_dir():
        reason = "the outside checkpoints are absent (../shared/checkpoints)"
        return [pytest.param(None, marks=pytest.mark.skip(reason))]
    rows = csv.DictReader((OUTSIDE / "cases.tsv").read_text().splitlines(), delimiter="\t")
    return [pytest.param(row, id=row["folder"]) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("row", outside_cases())
def test_outside_checkpoints(row, tmp_path):
    run = judge(OUTSIDE / row["folder"], OUTSIDE / row["original"], tmp_path)
    if row["expected"] == "pass":
        assert_sound(run, weights=7)
    else:
        assert_named(run, row["wrong tensor"] + ": ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "exporter", "scheme", "weights"),
    [
        ("llama", by_compressed_tensors, "FP8_BLOCK", 14),
        ("llama", by_compressed_tensors, "MXFP4A16", 14),
        ("llama", by_modelopt, "MXFP8_DEFAULT_CFG", 14),
        ("qwen3_moe", by_modelopt, "FP8_DEFAULT_CFG", 32),
        ("qwen3_moe", by_modelopt, "NVFP4_DEFAULT_CFG", 32),
        ("gpt_oss", by_modelopt, "NVFP4_DEFAULT_CFG", 12),
    ],
)
def test_shards_experts_and_short_edges(family, exporter, scheme, weights, tmp_path):
    original = make_original(tmp_path / "original", family, **SHORT_EDGES)
    folder = exporter(original, tmp_path / "export", scheme, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_sound(judge(folder, original, tmp_path), weights)


def test_gpt_oss(tmp_path):
    original = make_original(tmp_path / "original", "gpt_oss")
    folder = as_gpt_oss(original, tmp_path / "export")
    with tensors_of(folder) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_scales"][2, 5, 1] += 1
        codes = tensors["model.layers.1.mlp.experts.gate_up_proj_blocks"]
        codes.copy_(codes << 4 | codes >> 4)
    assert_named(
        judge(folder, original, tmp_path),
        "model.layers.0.mlp.experts.down_proj_scales, expert 2: scales do not belong",
        "model.layers.1.mlp.experts.gate_up_proj_blocks, expert 0: the nibbles of each byte",
    )


def test_fused_experts_against_separate_ones(tmp_path):
    original = make_original(tmp_path / "original", "qwen3_moe")
    fused = shutil.copytree(original, tmp_path / "fused")
    with tensors_of(fused) as tensors:
        for layer in (f"model.layers.{n}.mlp.experts" for n in range(2)):
            gate, up, down = (
                torch.stack([tensors.pop(f"{layer}.{e}.{name}_proj.weight") for e in range(4)])
                for name in ("gate", "up", "down")
            )
            halves = (gate, up) if ".0." in layer else (up, gate)
            tensors[f"{layer}.gate_up_proj"] = torch.cat(halves, 1)
            tensors[f"{layer}.down_proj"] = down
    run = judge(by_transformers(fused, tmp_path / "export"), original, tmp_path)
    assert_named(run, "model.layers.1.mlp.experts.gate_up_proj, expert 0: the codes are those of")


def test_each_fault_of_block_fp8_is_named(tmp_path):
    sizes = {"hidden_size": 320, "intermediate_size": 320, "num_hidden_layers": 4}
    original = make_original(tmp_path / "original", **sizes)
    folder = by_transformers(original, tmp_path / "export")
    mlp, query = "model.layers.{}.mlp.{}_proj.weight", "model.layers.3.self_attn.o_proj"
    expected = []

    def plant(key, change, cause):
        if change:
            tensors[key] = change(tensors.get(key))
        else:
            del tensors[key]
        expected.append(f"{key}: {cause}")

    def altered(at, change):
        def alter(x):
            y = x.float().clone()
            y[at] = change(y[at])
            return y.to(x.dtype)

        return alter

    with tensors_of(folder) as tensors, config_of(folder) as config:
        scales = mlp + "_scale_inv"
        plant(scales.format(0, "up"), torch.reciprocal, "the scales are inverted")
        plant(scales.format(0, "gate"), torch.t, "the scales are transposed")
        plant(scales.format(0, "down"), None, "a scale is missing")
        plant(scales.format(1, "up"), lambda x: x * 2, "a scale is wrong by one factor")
        plant(scales.format(1, "gate"), altered((2, 2), lambda s: s * 1.03), "scales do not belong")
        plant(scales.format(1, "down"), altered((0, 1), lambda s: s * torch.inf), "it holds NaN")
        plant(scales.format(2, "up"), lambda x: x[:2, :2], "the scales have the wrong shape")
        plant(mlp.format(2, "gate"), altered((7, 9), lambda c: c * torch.nan), "it holds NaN")
        plant(
            mlp.format(2, "down"), altered((7, 9), lambda c: c * 0.8), "codes are not the nearest"
        )
        plant("model.norm.weight", altered(3, lambda w: w * 1.01), "it is not quantized, and has")
        plant("model.layers.3.input_layernorm.weight", None, "the export lacks this tensor")
        plant("model.stray.weight", lambda _: torch.ones(2), "the original has no such tensor")
        plant("model.stray.weight_scale_inv", lambda _: torch.ones(1), "no quantized weight uses")
        plant(query + ".weight", lambda x: x, "it is quantized, and the config says that")
        config["quantization_config"]["modules_to_not_convert"] = [query]
        config["rms_norm_eps"] = 0.1
        expected.append("config.json has rms_norm_eps = 0.1")
    run = judge(folder, original, tmp_path)
    assert_named(run, *expected)
    assert run.output.index("not finite") < run.output.index("a wrong value")
    assert main(["report", str(tmp_path)]) == 0
    assert "weight that failed" in (tmp_path / "report.html").read_text()


def test_each_fault_of_nvfp4_is_named(tmp_path):
    original = make_original(tmp_path / "original", hidden_size=128, intermediate_size=128)
    folder = by_compressed_tensors(original, tmp_path / "export", "NVFP4A16")
    up, gate, down = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate", "down"))
    with tensors_of(folder) as tensors:
        tensors[up + "_global_scale"].reciprocal_()
        tensors[gate + "_global_scale"] /= 6
        swizzled = tensors[down + "_scale"].view(4, 32, 2, 4).permute(2, 1, 0, 3)
        tensors[down + "_scale"] = swizzled.reshape(128, 8)
    run = judge(folder, original, tmp_path)
    assert_named(
        run,
        f"{up}_global_scale: the scale is inverted",
        f"{gate}_global_scale: a scale is wrong by one factor: the weight decodes 6",
        f"{down}_scale: the scales are swizzled",
    )


def test_gemmas_norms_may_be_rounded_but_its_config_may_not_lie(tmp_path):
    original = make_original(tmp_path / "original", "gemma2")
    with tensors_of(original) as tensors:
        tensors["model.norm.weight"].normal_(std=0.1)
    folder = by_transformers(original, tmp_path / "export")
    with tensors_of(folder) as tensors, config_of(folder) as config:
        tensors["model.norm.weight"].add_(1).sub_(1)
        config["tie_word_embeddings"] = False
    assert_named(judge(folder, original, tmp_path), "config.json does not tie lm_head.weight")


@pytest.mark.slow
@pytest.mark.parametrize(("width", "wrong"), [(256, 0), (192, 6)])
def test_transformers_misreads_short_blocks(width, wrong, tmp_path):
    original = make_original(tmp_path / "original", hidden_size=128, intermediate_size=width)
    run = judge(by_transformers(original, tmp_path / "export"), original, tmp_path, "--load")
    assert run.code == bool(wrong)
    assert ["last block is short" in line for line in failures(run)] == [True] * wrong
    assert sum(case.check == "loaded" for case in run.report.cases) == 21


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    by_transformers(make_original(folder / "original"), folder / "export")
    return folder


@pytest.mark.parametrize(("named", "is_true"), [("e4m3", True), ("E4M3FN", True), ("e5m2", False)])
def test_the_format_that_the_config_names_is_that_of_the_codes(small, named, is_true, tmp_path):
    folder = shutil.copytree(small / "export", tmp_path / "export")
    with config_of(folder) as config:
        config["quantization_config"]["fmt"] = named
    entries = Export(folder, small / "original").model.entries
    weight = next(entry for entry in entries.values() if entry.quantized)
    if is_true:
        assert weight.coded().decoded().shape == weight.shape
    else:
        with pytest.raises(Mismatch, match="the config says e5m2"):
            weight.coded()


def configured(**keys):
    return lambda text: json.dumps(json.loads(text) | {"quantization_config": keys}).encode()


INT4 = {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 128}}}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "is truncated"),
        ("model.safetensors", lambda data: b"\xff" * 99, "is no safetensors file"),
        ("config.json", lambda data: data[:-9], "config.json"),
        ("config.json", lambda data: b"[]", "holds no JSON object"),
        ("config.json", configured(), "no config that says how"),
        ("config.json", configured(quant_method="gptq"), "quantized as gptq"),
        ("config.json", configured(quant_method="modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        ("config.json", configured(quant_method="compressed-tensors", config_groups=INT4), "int4"),
        ("config.json", configured(quant_method="fp8", weight_block_size=[0, 1]), "weight_block"),
    ],
)
def test_a_bad_export_is_refused_in_a_line(small, file, change, message, tmp_path):
    folder = shutil.copytree(small / "export", tmp_path / "export")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(BadInput, match=message) as refusal:
        Export(folder, small / "original")
    assert "\n" not in str(refusal.value)


def test_swapped_folders_are_wrong_use(small, tmp_path):
    run = judge(small / "original", small / "export", tmp_path)
    assert run.code == 2
    assert "Are the two swapped?" in run.output
