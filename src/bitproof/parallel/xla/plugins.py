"""The accelerator, precision and cluster of `XLAFSDPStrategy`, which Lightning calls plugins."""

from enum import StrEnum
from typing import Any, NoReturn

import torch

from bitproof.devices import count_xla_devices
from bitproof.errors import BadInput, CannotRun
from bitproof.parallel.xla import launch


class XLAAccelerator:
    """This host's XLA devices. No method starts the runtime, so all are safe before `launch`."""

    @staticmethod
    def name() -> str:
        return "tpu"

    @staticmethod
    def auto_device_count() -> int:
        """How many ranks `launch` starts, or 0 if torch-xla or its devices are missing."""
        try:
            return count_xla_devices()
        except CannotRun:
            return 0

    @staticmethod
    def is_available() -> bool:
        return XLAAccelerator.auto_device_count() > 0

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int | list[int]:
        """A count, or a list of indices. The text "4" is a count, and "0,1" a list."""
        here = count_xla_devices()
        if isinstance(devices, str):
            words = [word.strip() for word in devices.split(",") if word.strip()]
            if words and all(word.isdecimal() for word in words):
                devices = [int(word) for word in words] if "," in devices else int(words[0])
        everything = list(range(here))
        if isinstance(devices, bool) or devices not in (here, everything):
            raise BadInput(
                f"`launch` uses all {here} XLA devices of this host, so `devices` must be {here} "
                f"or {everything}, not {devices!r}"
            )
        return everything if isinstance(devices, list) else here

    @staticmethod
    def get_parallel_devices(devices: int | str | list[int]) -> list[torch.device]:
        parsed = XLAAccelerator.parse_devices(devices)
        indices = parsed if isinstance(parsed, list) else range(parsed)
        return [torch.device("xla", index) for index in indices]


class XLAPrecision(StrEnum):
    """The dtype of the forward and backward passes. Shards and optimizer state stay float32."""

    FLOAT32 = "32-true"
    BFLOAT16 = "bf16-true"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise BadInput(f"precision {value!r} is not supported in XLA: use {' or '.join(cls)}")

    @property
    def precision(self) -> str:
        return self.value

    @property
    def _desired_dtype(self) -> torch.dtype:
        return torch.float32 if self is XLAPrecision.FLOAT32 else torch.bfloat16


class XLAEnvironment:
    """The cluster, as the XLA runtime sees it. Calling a method starts the runtime."""

    def global_rank(self) -> int:
        return _runtime().global_ordinal()

    def local_rank(self) -> int:
        return _runtime().local_ordinal()

    def node_rank(self) -> int:
        return 0 if launch.on_cpu() else _runtime().host_index()

    def world_size(self) -> int:
        return _runtime().world_size()


def _runtime() -> Any:
    import torch_xla

    return torch_xla.runtime
