"""Which device to run on. Importing this loads no torch."""

import os
import sys
from typing import TYPE_CHECKING

from bitproof.errors import BadInput, CannotRun, brief

if TYPE_CHECKING:
    import torch

# The GPUs that `--simulate` takes, and the compute capability of each.
SIMULATED_GPUS = {"a100": (8, 0), "ada": (8, 9), "h100": (9, 0), "b200": (10, 0)}
_simulated: str | None = None


def default_device() -> str:
    """The device that the image was built for, or the CPU outside an image."""
    return os.environ.get("BITPROOF_DEVICE") or "cpu"


def open_device(name: str) -> "torch.device":
    """The device. If it cannot be used this raises with the reason, and never falls back."""
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise BadInput(f"unknown device {name!r}: use cpu, cuda, cuda:N or xla") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        why = (
            "no GPU is visible. Check the driver, and give docker run --gpus all"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} is built without CUDA, so it sees no GPU"
        )
        raise CannotRun(f"--device {name}: {why}")
    if device.type == "xla":
        find_xla()
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        raise CannotRun(f"--device {name} does not work: {brief(error)}") from error
    return device


def compute_capability(device: "torch.device") -> tuple[int, int] | None:
    """Of an NVIDIA GPU, or of the one that this process simulates on its CPU. Otherwise None."""
    import torch

    if gpu := simulated_gpu(device):
        return SIMULATED_GPUS[gpu]
    if device.type == "cuda" and torch.version.cuda:  # ROCm's devices are called "cuda" too
        return torch.cuda.get_device_capability(device)
    return None


def simulated_gpu(device: "torch.device") -> str | None:
    """The name of the GPU that this device stands in for, if any."""
    return _simulated if device.type == "cpu" else None


def set_simulated_gpu(name: str | None) -> None:
    """For `bitproof.simulate`, which also gives the CPU that GPU's operators."""
    global _simulated
    _simulated = name


def xla_platform() -> str:
    """torch-xla's name for what is behind its devices."""
    return os.environ.get("PJRT_DEVICE") or "TPU"


def find_xla() -> None:
    """Import torch-xla and check that its platform is here, without claiming a chip.

    Left to itself, torch-xla falls back to the CPU when there is no TPU.
    """
    platform = xla_platform()
    if platform not in ("CPU", "TPU"):
        raise BadInput(f"PJRT_DEVICE={platform} is not supported: use TPU or CPU")
    os.environ["PJRT_DEVICE"] = platform
    try:
        from torch_xla._internal import tpu
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and "torch_xla" in (error.name or "")
        why = "is not installed" if missing else f"does not load ({brief(error)})"
        raise CannotRun(
            f"torch-xla {why}. Use the image appliance:tpu, or install torch-xla and torch "
            "of the same version"
        ) from error
    if platform == "TPU" and not tpu.num_available_chips():
        raise CannotRun(
            "no TPU is visible. On a TPU VM, give docker run --privileged --network host. "
            "To run XLA on the CPU instead, set PJRT_DEVICE=CPU"
        )


def manual_seed(seed: int) -> None:
    """Seed every generator in use. torch's own function leaves out XLA's."""
    import torch

    # torch.manual_seed takes a millisecond, to queue the seed for devices that are not there.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(seed)
    xla = sys.modules.get("torch_xla")
    if xla and xla._XLAC._xla_runtime_is_initialized():
        xla.manual_seed(seed)
