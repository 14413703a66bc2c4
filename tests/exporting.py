"""Exports models with the real exporters, and alters what they wrote."""

import json
import re
import shutil
from contextlib import contextmanager

import torch
import transformers
from families import FAMILIES
from helpers import run_suite
from safetensors.torch import load_file, save_file


def judge(quantized, original, results, *more):
    folders = "--quantized", quantized, "--original", original
    return run_suite(results, *folders, *more, suite="checkpoint")


def failures(run):
    """The first line of each. A block that fails for a wrong tensor in it is left out."""
    failed = (case for case in run.report.cases if case.failed and case.check != "block")
    return sorted(case.message.partition("\n")[0] for case in failed)


def assert_sound(run, weights=None):
    assert run.code == 0, run.output
    assert {case.verdict for case in run.report.cases} == {"passed"}
    judged = [case for case in run.report.cases if "expected" in case.figures]
    if weights is not None:
        assert len(judged) == weights
        assert all(0.5 < case.figures["error"] / case.figures["expected"] < 1.5 for case in judged)


def assert_named(run, *starts):
    assert run.code == 1
    found = failures(run)
    wanted = sorted(starts)
    assert len(found) == len(wanted), found
    assert all(map(str.startswith, found, wanted)), found


def make_original(folder, family="llama", **sizes):
    """Rows differ in size, as those of a trained model do, so that a misplaced scale shows."""
    model_type, usual = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(usual | sizes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in (p.data for p in model.parameters() if p.ndim > 1):
        weight *= torch.exp2(torch.randn(*weight.shape[:-1], 1))
    model.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def by_modelopt(original, folder, name, **options):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    tokens = torch.randint(512, (8, 128))
    with torch.compiler.set_stance("force_eager"):
        model = mtq.quantize(load(original), getattr(mtq, name), lambda model: model(tokens))
        export_hf_checkpoint(model, export_dir=folder, **options)
    return folder


def by_compressed_tensors(original, folder, preset, **options):
    """With the scales of llm-compressor's min-max observer, for a preset that needs no data."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = load(original)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for name, layer in layers.items():
        x, args = layer.weight.data, layer.quantization_scheme.weights
        height, width = args.block_structure or (1, args.group_size or x.shape[1])
        tiles = _tiles(x, height, width)
        whole = []
        if hasattr(layer, "weight_global_scale"):
            fused = (m for other, m in layers.items() if _fused(other) == _fused(name))
            amax = max(m.weight.data.abs().max() for m in fused)
            whole = [layer.weight_global_scale.data.copy_(generate_gparam(-amax, amax))]
        scales, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, *whole)
        layer.weight_scale.data.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    with torch.compiler.set_stance("force_eager"):
        compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)
    return folder


def _fused(name):
    return re.sub(r"\b[qkv]_proj$", "qkv", re.sub(r"\b(gate|up)_proj$", "gate_up", name))


def _tiles(x, height, width):
    whole = torch.nn.functional.pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    return whole.view(len(whole) // height, height, -1, width)


def by_transformers(original, folder, change=lambda name, x: x):
    """DeepSeek's layout. `change` moves each weight first, as a calibration does."""
    from bitproof.backends.exporters.transformers import export

    shutil.copytree(original, folder)
    with tensors_of(folder) as tensors, config_of(folder) as config:
        for key in [key for key in tensors if key.endswith(("_proj.weight", "_proj"))]:
            x = change(key, tensors[key])
            parts = [export(matrix, "float") for matrix in x.view(-1, *x.shape[-2:])]
            codes, scales = (torch.stack(each).squeeze(0) for each in zip(*parts, strict=True))
            tensors[key], tensors[key + "_scale_inv"] = codes, scales
        config["quantization_config"] = transformers.FineGrainedFP8Config().to_dict()
    return folder


def as_gpt_oss(original, folder):
    """The hub's layout, from ModelOpt's quantizer."""
    from bitproof.backends.exporters.modelopt import export_mx

    shutil.copytree(original, folder)
    with tensors_of(folder) as tensors, config_of(folder) as config:
        for key in [key for key in tensors if ".experts." in key and key.endswith("_proj")]:
            x = tensors.pop(key).transpose(1, 2)
            codes, scales = export_mx(x.reshape(-1, x.shape[2]), bits=4)
            tensors[key + "_blocks"] = codes.view(*x.shape[:2], -1, 16)
            tensors[key + "_scales"] = scales.view(*x.shape[:2], -1)
        left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    return folder


@contextmanager
def tensors_of(folder):
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    yield tensors
    whole = {key: x.contiguous().clone() for key, x in tensors.items()}
    save_file(whole, folder / "model.safetensors", {"format": "pt"})


@contextmanager
def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))
