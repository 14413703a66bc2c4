"""The precision and the cluster of `XLAFSDPStrategy`, which Lightning calls plugins."""

from enum import StrEnum
from typing import Any, NoReturn

import torch

from bitproof.errors import BadInput
from bitproof.parallel.xla import launch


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
