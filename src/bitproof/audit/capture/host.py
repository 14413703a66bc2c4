"""Moves small tensors between the host and a device, without making the training thread wait."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from bitproof.audit.events import Array

_copies: list[Any] = []  # a CUDA event for each copy that has been started


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def download(tensor: Tensor) -> Array:
    """A copy on the host. Its contents are undefined until the next `fence` has been passed.

    One-byte floats come as their codes.
    """
    copy = start_copy(tensor.detach().resolve_neg())
    if copy.itemsize == 1 and copy.is_floating_point():
        return copy.view(torch.uint8).numpy()
    if copy.dtype == torch.bfloat16:
        return copy.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return copy.numpy()


def number(value: Any) -> Array:
    """A setting that may be a number or a tensor."""
    return download(value) if isinstance(value, Tensor) else np.array(float(value))


def start_copy(tensor: Tensor) -> Tensor:
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
    if tensor.is_cuda:
        _copies.append(torch.cuda.current_stream(tensor.device).record_event())
    return copy


def fence() -> Callable[[], None]:
    """A function that returns once the copies so far have arrived. Any thread may call it."""
    started = _copies.copy()
    del _copies[: len(started)]

    def passed() -> None:
        for event in started:
            event.synchronize()

    return passed


def wait() -> None:
    """Stall until the copies so far have arrived, for the few things that capture decides by."""
    for event in _copies:
        event.synchronize()


def upload(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # a copy from pageable memory may wait for the stream
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def lane(device: torch.device) -> tuple[torch.device, Any]:
    """What to cache an upload under. Another stream could read it before it has arrived."""
    return device, torch.cuda.current_stream(device) if device.type == "cuda" else None


def on(where: tuple[torch.device, Any]) -> AbstractContextManager[Any]:
    """Work in here follows all that was queued on this lane."""
    return nullcontext() if where[1] is None else torch.cuda.stream(where[1])
