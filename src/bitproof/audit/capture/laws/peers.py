"""Repeats the run's collectives on tangents, in gloo groups that the run knows nothing of.

No collective of the audit's can then be mistaken for one of the run's. If ranks disagree, they lose
time and the check, and the run goes on.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bitproof.audit.capture import internals
from bitproof.audit.capture.laws.jvp import NoDerivative
from bitproof.audit.capture.taps import Operation, tensors_in
from bitproof.errors import CannotRun

PATIENCE = timedelta(seconds=120)
_SUM, _AVERAGE = 0, 1  # of torch's ReduceOp
# For each collective, its kind, the argument that it reads, and the one that it writes.
_KINDS = {
    "c10d::allreduce_": ("reduce", "tensors", "tensors"),
    "c10d::broadcast_": ("broadcast", "tensors", "tensors"),
    "c10d::allgather_": ("gather", "input_tensors", "output_tensors"),
    "c10d::_allgather_base_": ("gather", "input_tensor", "output_tensor"),
    "c10d::reduce_scatter_": ("scatter", "input_tensors", "output_tensors"),
    "c10d::_reduce_scatter_base_": ("scatter", "input_tensor", "output_tensor"),
    "c10d::alltoall_": ("exchange", "input_tensors", "output_tensors"),
    "c10d::alltoall_base_": ("exchange", "input", "output"),
    "_c10d_functional::all_reduce": ("reduce", "input", ""),
    "_c10d_functional::all_reduce_": ("reduce", "input", ""),
    "_c10d_functional::all_gather_into_tensor": ("gather", "input", ""),
    "_c10d_functional::reduce_scatter_tensor": ("scatter", "input", ""),
    "_c10d_functional::all_to_all_single": ("exchange", "input", ""),
}
_broken: set[tuple[int, ...]] = set()
_counts: Counter[tuple[int, ...]] = Counter()  # of the collectives of each group


def _reduction_of(given: Any) -> int | None:
    if isinstance(given, str):
        return {"sum": _SUM, "avg": _AVERAGE}.get(given)
    if not hasattr(given, "op"):  # as in torch 2.9
        raise CannotRun(
            "this version of torch does not show how a collective reduces, which the full level "
            "needs here. Use a later one, or --level quick"
        )
    return given.op()


class Collective:
    def __init__(self, operation: Operation) -> None:
        if operation.name not in _KINDS:
            raise NoDerivative(f"tangents do not follow {operation.name}")
        self._given = given = operation.given
        self.kind, source, self._target = _KINDS[operation.name]
        self.sources = tensors_in(given[source])
        group = internals.process_group(given.get("process_group", given.get("group_name")))
        self._ranks = tuple(dist.get_process_group_ranks(group))
        self._number = _counts[self._ranks] = _counts[self._ranks] + 1
        self._reduction = _reduction_of(given.get("reduce_op", "sum"))

    @property
    def is_linear(self) -> bool:
        """A maximum is taken to steady a softmax or a scale, and cancels."""
        return self._reduction in (_SUM, _AVERAGE)

    def targets(self, result: Any) -> list[Tensor]:
        return tensors_in(self._given[self._target] if self._target else result)

    def agree(self) -> None:
        """gloo kills a process that is sent more than it expects, so ranks first compare notes."""
        size = 0 if self.kind == "exchange" else sum(source.numel() for source in self.sources)
        own = zlib.crc32(f"{self.kind} {size} {self._number}".encode()) % 2**20
        notes = torch.tensor([own, own**2], dtype=torch.int64, device="cpu")
        if not torch.equal(summed(self._ranks, notes), notes * len(self._ranks)):
            _broken.add(self._ranks)
            raise NoDerivative("its ranks do not run the same collectives on tangents")

    def repeat(self, targets: list[Tensor], tangents: Sequence[Tensor | None]) -> list[Tensor]:
        """The tangents of `targets`, from those of the sources."""
        flat = [
            torch.zeros(source.numel(), device="cpu") if own is None else own.flatten().cpu()
            for source, own in zip(self.sources, tangents, strict=True)
        ]
        sizes = [target.numel() for target in targets]
        found = self._run(torch.cat(flat).float(), sizes)
        if self._reduction == _AVERAGE:
            found = found / len(self._ranks)
        parts = zip(found.split(sizes), targets, strict=True)
        return [part.view(target.shape).to(target.device) for part, target in parts]

    def _run(self, flat: Tensor, sizes: list[int]) -> Tensor:
        count, own = len(self._ranks), self._ranks.index(dist.get_rank())
        if self.kind in ("reduce", "broadcast"):
            return summed(self._ranks, flat * (self._given.get("root_rank", own) == own))
        if self.kind == "scatter":
            lengths = _lengths(self.sources, None, count, len(flat))
            return summed(self._ranks, flat).split(lengths)[own]
        sent = _lengths(self.sources, self._given.get("input_split_sizes"), count, len(flat))
        if self.kind == "gather":
            flat, sent = flat.repeat(count), [len(flat)] * count
        received = sizes if len(sizes) == count else [sum(sizes) // count] * count
        if rows := self._given.get("output_split_sizes"):
            received = [n * sum(sizes) // max(sum(rows), 1) for n in rows]
        found = flat.new_empty(sum(received))
        _wait(self._ranks, lambda group: group.alltoall_base(found, flat, received, sent))
        return found


def _lengths(tensors: list[Tensor], rows: Any, count: int, total: int) -> list[int]:
    """How many elements go to each rank."""
    if len(tensors) == count:
        return [tensor.numel() for tensor in tensors]
    return [n * total // max(sum(rows), 1) for n in rows] if rows else [total // count] * count


def summed(ranks: tuple[int, ...], values: Tensor) -> Tensor:
    total = values.clone()
    if len(ranks) > 1 and total.numel():
        _wait(ranks, lambda group: group.allreduce([total]))
    return total


def _wait(ranks: tuple[int, ...], start: Any) -> None:
    try:
        if ranks in _broken:
            raise RuntimeError
        start(_group(internals.default_store(), ranks)).wait()
    except RuntimeError as error:
        _broken.add(ranks)
        raise NoDerivative("another rank did not join in an exchange of the audit's") from error


@cache
def _group(store: Any, ranks: tuple[int, ...]) -> Any:
    own = dist.PrefixStore(f"bitproof/tangents/{len(ranks)}/{hash(ranks)}", store)
    return dist.ProcessGroupGloo(own, ranks.index(dist.get_rank()), len(ranks), PATIENCE)
