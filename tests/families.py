"""Tiny random models of the families that people fine-tune, each with data and a config."""

import json

import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from sample_model import make_config

TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
WINDOWED = TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
# By a name for the family, the `model_type` of its config and the sizes.
FAMILIES = {
    "llama": ("llama", TEXT),
    "llama4": ("llama4_text", TEXT | {"intermediate_size_mlp": 64, "num_local_experts": 4}),
    "qwen3": ("qwen3", TEXT),
    "qwen3_moe": (
        "qwen3_moe",
        TEXT | {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma2": ("gemma2", WINDOWED),
    "gemma3_text": ("gemma3_text", WINDOWED),
    "gemma3_vision": (
        "gemma3",
        {"text_config": WINDOWED, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "gpt_oss": ("gpt_oss", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def make_family(folder, family, **keys):
    """Writes the sample config with a model of this family and any more keys. Returns its path."""
    path = make_config(folder)
    model_type, sizes = FAMILIES[family]
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model(model_type, **sizes)
    transformers.AutoModelForCausalLM.from_config(described).save_pretrained(folder / "model")
    settings = {"torch_compile": False, "tokenizer_type": "PreTrainedTokenizerFast"} | keys
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))
    return path


def make_mxfp4(folder, **keys):
    """gpt-oss as the hub has it, with MXFP4 experts. Their values are 1.5 / 64 and -1 / 64."""
    keys["model_quantization_config"] = "Mxfp4Config"
    keys["model_quantization_config_kwargs"] = {"dequantize": True}
    path = make_family(folder, "gpt_oss", **keys)
    weights = load_file(file := folder / "model/model.safetensors")
    for name in [name for name in weights if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.full((*blocks, 16), 0xA3, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(blocks, 127 - 6, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    described = json.loads((file := folder / "model/config.json").read_text())
    file.write_text(json.dumps(described | {"quantization_config": {"quant_method": "mxfp4"}}))
    return path
