"""Writes FOLDER/model, and compressed-tensors' FP8 export of it, with only an image's packages."""

import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from bitproof.suites.common.sample_model import SMALL_SHAPES, make_model

folder = Path(sys.argv[1])
make_model(folder / "model", 0, SMALL_SHAPES)
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)
scheme = QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
apply_quantization_config(model, scheme)
for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
    layer.weight_scale.data.copy_(layer.weight.data.abs().amax(1, keepdim=True) / 448)
compressor = ModelCompressor.from_pretrained_model(model)
with torch.compiler.set_stance("force_eager"):
    compressor.compress_model(model)
model.save_pretrained(folder / "export")
compressor.update_config(folder / "export")
