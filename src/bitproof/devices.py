"""Which device to run on. Importing this loads no torch."""

import os
from typing import TYPE_CHECKING

from bitproof.errors import BadInput, CannotRun, brief

if TYPE_CHECKING:
    import torch


def default_device() -> str:
    """The one that the image promises."""
    return os.environ.get("BITPROOF_DEVICE") or "cpu"


def open_device(name: str) -> "torch.device":
    """The device, or the reason why it cannot be used. There is no fallback."""
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise BadInput(f"unknown device {name!r}: use cpu, cuda or cuda:N") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        why = (
            "no GPU is visible. Check the driver, and give docker run --gpus all"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} is built without CUDA, so it sees no GPU"
        )
        raise CannotRun(f"--device {name}: {why}")
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        raise CannotRun(f"--device {name} does not work: {brief(error)}") from error
    return device
