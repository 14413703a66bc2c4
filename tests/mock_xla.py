"""A stand-in for the parts of torch-xla that bitproof reads before it starts any rank."""

import sys
from dataclasses import dataclass
from unittest.mock import MagicMock

from bitproof import devices

MODULES = (
    "_internal",
    "backends",
    "distributed",
    "distributed.fsdp",
    "distributed.fsdp.wrap",
    "runtime",
)


class Wrapper:
    """For `XlaFullyShardedDataParallel`."""

    def __init__(self, module, **options):
        self.module = module
        self.options = options
        self.no_sync = MagicMock()


@dataclass
class Tpu:
    """For `torch_xla._internal.tpu`."""

    chips: int = 4
    cores: int = 1
    hosts: int = 1
    bounds: int | None = None  # the processes that TPU_PROCESS_BOUNDS asks for

    def num_available_chips(self):
        return self.chips

    def num_logical_cores_per_chip(self):
        return self.cores

    def num_local_processes(self):
        return min(self.chips, self.bounds or self.chips)

    def num_tpu_workers(self):
        return self.hosts

    def process_bounds_size(self):
        return self.bounds


def install(monkeypatch, folder, **tpu):
    """Makes this process see a TPU host, whose device files are in `folder`."""
    xla = MagicMock()
    xla._internal.tpu = Tpu(**tpu)
    xla.distributed.fsdp.XlaFullyShardedDataParallel = Wrapper
    monkeypatch.setitem(sys.modules, "torch_xla", xla)
    for name in MODULES:
        module = xla
        for part in name.split("."):
            module = getattr(module, part)
        monkeypatch.setitem(sys.modules, f"torch_xla.{name}", module)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    monkeypatch.setattr(devices, "_DEV", folder)
    (folder / "accel0").touch()
    return xla
