"""Loads the Python of Transformer Engine and Megatron Core with "cuda" spelt "cpu"."""

import os
import re
import sys
from contextlib import nullcontext
from importlib import machinery
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0", NVTE_FUSED_ATTN="0")
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_MASKED_SOFTMAX_FUSION="0")
CAPABILITY = 9, 0


# What the libraries get in place of torch.cuda.
class _Stream:
    cuda_stream = 0

    def __init__(self, *args, **kwargs): ...
    def __getattr__(self, name):
        return lambda *args, **kwargs: self


class _Cuda:
    Stream = Event = _Stream
    nvtx = MagicMock()
    FloatTensor, HalfTensor = torch.FloatTensor, torch.HalfTensor
    BFloat16Tensor = torch.BFloat16Tensor
    is_available = staticmethod(lambda: True)
    current_device = staticmethod(lambda: "cpu")
    current_stream = default_stream = staticmethod(lambda *args: _Stream())
    stream = staticmethod(lambda stream: nullcontext())
    synchronize = set_device = empty_cache = staticmethod(lambda *args: None)
    is_current_stream_capturing = staticmethod(lambda: False)
    get_device_capability = staticmethod(lambda *args: CAPABILITY)
    get_rng_state = staticmethod(lambda *args, **kwargs: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *args: torch.set_rng_state(state))
    manual_seed = staticmethod(torch.manual_seed)

    def get_device_properties(self, *args):
        return SimpleNamespace(major=CAPABILITY[0], minor=CAPABILITY[1], multi_processor_count=132)

    def __getattr__(self, name):
        return getattr(torch.cuda, name)


torch._standin = _Cuda()
_REPLACED = "_{0}_cuda_rng_state = lambda {1}: torch.{0}_rng_state({2})\ndef _unused("
_SPELLINGS = [
    (r"torch\.device\(.cuda., torch\.cuda\.current_device\(\)\)", 'torch.device("cpu")'),
    (r"(?<!from )(?<!import )torch\.cuda\.(?!\w+Tensor[\"'])", "torch._standin."),
    (r"([\"'])torch\.cuda\.(\w+Tensor)", r"\1torch.\2"),
    (r"torch\.is_autocast_enabled\(\)", 'torch.is_autocast_enabled("cpu")'),
    (r"torch\.version\.cuda", '"13.0"'),
    (r"([\"'])cuda\1", r"\1cpu\1"),
    (r"\.is_cuda\b", ".is_cpu"),
    (r"\.cuda\([^()]*(\(\))?\)", ".cpu()"),
    (r"(?m)^def _get_cuda_rng_state\(", _REPLACED.format("get", "*a, **k", "")),
    (r"(?m)^def _set_cuda_rng_state\(", _REPLACED.format("set", "s, *a, **k", "s")),
    (r"(?m)^load_framework_extension\(.*", ""),
]
_ABSENT = re.compile(r"transformer_engine\.(jax|\w+\.triton|pytorch\.onnx_extensions)")
_RESPELT = re.compile(r"(transformer_engine|megatron|bitproof\.backends\.transformer_engine)\b")


class _Source(machinery.SourceFileLoader):
    def get_code(self, name):
        text = self.get_data(self.path).decode()
        for old, new in _SPELLINGS:
            text = re.sub(old, new, text)
        return compile(text, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name, path, target=None):
        if name == "transformer_engine.jax":
            raise ImportError(name)
        if _ABSENT.match(name):
            return machinery.ModuleSpec(name, self, is_package=True)
        if not _RESPELT.match(name):
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec and (spec.origin or "").endswith(".py"):
            spec.loader = _Source(name, spec.origin)
        return spec

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module): ...


sys.meta_path.insert(0, _Finder())
