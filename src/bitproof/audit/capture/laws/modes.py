"""Runs code again as the run had set torch up for it, and leaves that set-up as it was."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Autocast:
    dtypes: dict[str, torch.dtype]  # by the type of device, where it is on

    @classmethod
    def now(cls) -> "Autocast":
        """The audit's own code has it off, so call this outside the guard."""
        enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls({device: torch.get_autocast_dtype(device) for device in enabled})

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device in {*self.dtypes, *self.now().dtypes, "cpu"}:
                dtype = self.dtypes.get(device)
                stack.enter_context(torch.autocast(device, dtype, bool(dtype), cache_enabled=False))
            depth = torch.autocast_increment_nesting()
            try:
                yield
            finally:  # a graph that raises does not leave the regions that it has entered
                while torch.autocast_decrement_nesting() >= depth:
                    pass


def same_random_state(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Random numbers that are drawn in here for these tensors are drawn again afterwards."""
    return torch.random.fork_rng(list({tensor.device for tensor in tensors if tensor.is_cuda}))
