"""Makes this process's CPU take the paths of an NVIDIA GPU.

The CPU gets that GPU's compute capability, its scaled GEMM on the oracle's model of its tensor
cores, CUDA's division by a number, and its fused Adam. These are CPU kernels of torch's own
operators, so whatever lies above the dispatcher, such as autograd or a `TorchDispatchMode`, works
as it does on the GPU.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bitproof import devices
from bitproof.errors import unknown
from bitproof.simulate import adam, division, grouped_mm, scaled_mm

__all__ = ["install", "installed", "uninstall"]

_library: torch.library.Library | None = None  # the kernels stay registered while it lives


def install(gpu: str) -> None:
    """Simulate `gpu` in this process and in its forks, in place of any other."""
    global _library
    if gpu not in devices.SIMULATED_GPUS:
        raise unknown("GPU", gpu, devices.SIMULATED_GPUS)
    uninstall()
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in (
            division.KERNELS | scaled_mm.kernels(gpu) | grouped_mm.kernels(gpu)
        ).items():
            _library.impl(name, kernel, "CPU")
        for name, step in adam.kernels().items():
            _library.impl(name, step, "CPU", with_keyset=True)
    devices.set_simulated_gpu(gpu)


def uninstall() -> None:
    """Give the CPU its own kernels back."""
    global _library
    if _library is not None:
        _library._destroy()
        _library = None
    devices.set_simulated_gpu(None)


@contextmanager
def installed(gpu: str) -> Iterator[None]:
    install(gpu)
    try:
        yield
    finally:
        uninstall()
