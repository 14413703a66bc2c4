"""What a run ran on."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

import bitproof
from bitproof.devices import xla_platform

_PACKAGES = (
    *("torch", "torchao", "transformer_engine", "torch_xla", "libtpu"),
    *("numpy", "ml_dtypes", "llvmlite", "triton", "transformers"),
)


def describe_stack() -> dict[str, str]:
    """Versions and the image. Imports none of them, so it works when one is broken."""
    stack = {"bitproof": bitproof.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            stack[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    stack["platform"] = f"{platform.system()} {platform.machine()}"
    # A container cannot see its image's id, so the image also carries a hash of its own contents.
    built = Path(sys.prefix, "build-id")
    fallback = f"build:{built.read_text().strip()}" if built.is_file() else "none"
    stack["image"] = os.environ.get("BITPROOF_IMAGE") or fallback
    return stack


def describe_device(name: str) -> str:
    import torch

    device = torch.device(name)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{name} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"
    if device.type == "xla":
        return f"{name} ({xla_platform()})"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else name
