"""Describes the software and the device that a run used."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import bitproof
from bitproof.backends.loading import BUILT_IN, DISTRIBUTIONS
from bitproof.devices import SIMULATED_GPUS, simulated_gpu, xla_platform

# Besides the package of each built-in backend, these can change a result.
_LIBRARIES = ("libtpu", "numpy", "ml_dtypes", "llvmlite", "triton")


def describe_stack() -> dict[str, str]:
    """Package versions and the image. No package is imported, so a broken one does no harm."""
    stack = {"bitproof": bitproof.__version__, "python": platform.python_version()}
    for package in (*sorted(BUILT_IN.keys() - stack.keys()), *_LIBRARIES):
        try:
            stack[package] = importlib.metadata.version(DISTRIBUTIONS.get(package, package))
        except importlib.metadata.PackageNotFoundError:
            continue
    stack["platform"] = f"{platform.system()} {platform.machine()}"
    # A container cannot see its image's id, so the image also carries a hash of its own contents.
    built = Path(sys.prefix, "build-id")
    fallback = f"build:{built.read_text().strip()}" if built.is_file() else "none"
    stack["image"] = os.environ.get("BITPROOF_IMAGE") or fallback
    return stack


def versions_of(packages: Iterable[str]) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def describe_device(name: str) -> str:
    import torch

    device = torch.device(name)
    if gpu := simulated_gpu(device):
        major, minor = SIMULATED_GPUS[gpu]
        return f"{name} (simulated {gpu}, sm_{major}{minor})"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{name} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"
    if device.type == "xla":
        return f"{name} ({xla_platform()})"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else name
