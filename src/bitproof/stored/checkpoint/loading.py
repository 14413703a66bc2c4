"""Loads a quantized checkpoint through transformers, on the CPU, as plain weights."""

from importlib.util import find_spec
from pathlib import Path

import torch

from bitproof.errors import CannotRun
from bitproof.stored.checkpoint.files import in_memory
from bitproof.stored.checkpoint.model import Model

# For each method: transformers' config, the setting that makes it decode, and what it needs.
_LOADERS = {
    "fp8": ("FineGrainedFP8Config", {"dequantize": True}, "accelerate"),
    "mxfp4": ("Mxfp4Config", {"dequantize": True}, "accelerate"),
    "compressed-tensors": ("CompressedTensorsConfig", {"dequantize": True}, "compressed_tensors"),
}


def require_loader(method: str) -> None:
    if method not in _LOADERS:
        raise CannotRun(f"--load: transformers cannot load a {method} checkpoint on a CPU")
    for package in ("transformers", _LOADERS[method][2]):
        if not find_spec(package):
            raise CannotRun(f"--load needs {package}: pip install {package.replace('_', '-')}")


def load(folder: Path, model: Model) -> Model:
    """It runs no code of the checkpoint's own."""
    import transformers

    assert model.quantization
    kind, settings, _ = _LOADERS[model.quantization.method]
    architecture = next(iter(model.config.get("architectures") or ()), "")
    loader = getattr(transformers, str(architecture), transformers.AutoModelForCausalLM)
    with torch.compiler.set_stance("force_eager"):
        loaded = loader.from_pretrained(
            folder,
            dtype=torch.bfloat16,
            quantization_config=getattr(transformers, kind)(**settings),
            trust_remote_code=False,
            local_files_only=True,
        )
    return Model(in_memory(loaded.state_dict()), model.config)
