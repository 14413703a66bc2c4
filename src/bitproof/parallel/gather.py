"""All-gather of a matrix that is split by rows, as codes and scales.

The result has the bits of the whole matrix quantized in one process. Where a tile spans ranks,
they first agree on its amax.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from bitproof.errors import BadInput
from bitproof.quant import Quantized
from bitproof.quant.elements import check_input
from bitproof.quant.ops import unflatten
from bitproof.quant.quantizers import quantize_matrix
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import NVFP4Scaling, Recipe, Spec, Tile, as_spec, rotates

# torch 2.13 renamed both, and warns about the old names.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Split:
    """How many rows each rank of a group holds."""

    rows: tuple[int, ...]
    group: ProcessGroup

    @classmethod
    def chunks(cls, total: int, group: ProcessGroup, unit: int = 1) -> Self:
        """Split `total` slices of `unit` rows as FSDP2 and DTensor do: the last ranks get fewer."""
        most = -(-total // group.size())
        sizes = (min(most, max(total - rank * most, 0)) for rank in range(group.size()))
        return cls(tuple(size * unit for size in sizes), group)

    @classmethod
    def of(cls, shard: Tensor, group: ProcessGroup) -> Self:
        """Find the split by gathering every rank's number of rows."""
        rows = _all_gather(torch.tensor([len(shard)], device=shard.device), group)
        return cls(tuple(rows.flatten().tolist()), group)

    @property
    def total(self) -> int:
        return sum(self.rows)

    def spans(self, unit: int = 1) -> list[range]:
        """For each rank, the indices of the blocks of `unit` rows that it holds any part of."""
        return [
            range((stop - rows) // unit, -(-stop // unit)) if rows else range(0)
            for rows, stop in zip(self.rows, accumulate(self.rows), strict=True)
        ]

    def cut(self, unit: int) -> list[int]:
        """The indices of the blocks of `unit` rows that lie on more than one rank."""
        stops = accumulate(self.rows)
        return sorted({stop // unit for stop in stops if stop % unit and stop < self.total})


@dataclass(frozen=True)
class _Section:
    """The part of each rank's payload that holds its rows of one tensor, padded to one length."""

    dtype: torch.dtype
    width: int  # elements in a row
    spans: list[range]  # the rows that each rank sends
    shape: tuple[int, ...]  # of the whole tensor

    @property
    def height(self) -> int:
        return max(map(len, self.spans))

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.dtype.itemsize

    def pad(self, own: Tensor) -> Tensor:
        return F.pad(own, (0, 0, 0, self.height - len(own)))

    def join(self, by_rank: Tensor) -> Tensor:
        rows = max(span.stop for span in self.spans)
        whole = by_rank.new_empty(rows, self.width, dtype=self.dtype)
        for span, data in zip(self.spans, by_rank, strict=True):
            if span and self.nbytes:  # a clone, for the alignment that float32 needs
                received = data.clone().view(self.dtype).view(self.height, self.width)
                whole[span.start : span.stop] = received[: len(span)]
        return whole.view(self.shape)


@dataclass(frozen=True)
class Layout:
    """How to read the ranks' payloads.

    It must hold no tensor. FSDP2 makes payloads on one CUDA stream and has them read on another,
    and only the payloads are kept from being overwritten in between.
    """

    spec: Spec
    axis: int  # of the quantized matrix, along which it is split over ranks
    columns: int  # of the quantized matrix
    world: int
    sections: tuple[_Section, ...]  # the codes, and then the scales

    @property
    def nbytes(self) -> int:
        return sum(section.nbytes for section in self.sections)

    def assemble(self, payloads: Tensor) -> Quantized:
        """The whole matrix, from every rank's payload in rank order."""
        sizes = [section.nbytes for section in self.sections]
        parts = payloads.reshape(self.world, self.nbytes).split(sizes, dim=1)
        tensors = [section.join(part) for section, part in zip(self.sections, parts, strict=True)]
        return unflatten(
            [t.movedim(0, self.axis).contiguous() for t in tensors], self.spec, self.columns
        )


class QuantizedShard:
    """This rank's rows, quantized. `payload` has the same size on every rank."""

    def __init__(
        self, x: Tensor, spec: Spec, columnwise: bool, split: Split, scale: Tensor | None = None
    ) -> None:
        check_exact(spec, columnwise, split)
        self.spec = spec
        self.columnwise = columnwise
        self.split = split
        self.axis = int(columnwise)  # the axis of the quantized matrix that is split over ranks
        rank = split.group.rank()
        stored = self._stored_split()
        # Rows of zeros stand in for the part of the first tile that other ranks hold.
        lead = split.spans()[rank].start % (spec.tile[self.axis] or 1)
        padded = F.pad(x, (0, 0, lead, 0)) if lead else x
        tensors = quantize_matrix(padded, spec, columnwise, scale, self._share_amax)
        # How many rows of x lie behind one row of each tensor. None stands for all rows.
        rows_per_byte = spec.format.codes_per_byte if columnwise else 1
        units = [rows_per_byte, *(stored_scale.tile[self.axis] for stored_scale in spec.scales)]
        sections = []
        self.parts = []
        for tensor, unit in zip((t.movedim(self.axis, 0) for t in tensors), units, strict=True):
            if unit:
                spans = stored.spans(unit)
                own = tensor[lead // unit :]
                shape = max(span.stop for span in spans), own.shape[1]
            else:  # every rank has all of these scales, and sends its share of them
                spans = Split.chunks(tensor.numel(), split.group).spans()
                own = tensor.reshape(-1, 1)[spans[rank].start : spans[rank].stop]
                shape = tensor.shape[0], tensor.shape[1]
            sections.append(_Section(own.dtype, own.shape[1], spans, shape))
            self.parts.append(sections[-1].pad(own))
        columns = stored.total if columnwise else x.shape[1]
        self.layout = Layout(spec, self.axis, columns, len(split.rows), tuple(sections))

    @property
    def payload(self) -> Tensor:
        return joint_payload([self])

    def _stored_split(self) -> Split:
        if self.columnwise and rotates(self.spec):  # the transform pads to a multiple of 16
            return Split(tuple(rows + -rows % 16 for rows in self.split.rows), self.split.group)
        return self.split

    def _share_amax(self, amax: Tensor, tile: Tile) -> Tensor:
        """Give each tile that spans ranks the amax of all its parts."""
        extent = tile[self.axis]
        group = self.split.group
        if extent is None:
            return all_reduce_amax(amax, group)
        if cut := self.split.cut(extent):
            tiles = amax.movedim(self.axis, 0)
            span = self.split.spans(extent)[group.rank()]
            slots = [slot for slot, index in enumerate(cut) if index in span]
            own = [cut[slot] - span.start for slot in slots]
            shared = tiles.new_zeros(len(cut), tiles.shape[1])
            shared[slots] = tiles[own]
            tiles[own] = all_reduce_amax(shared, group)[slots]
        return amax

    def gather(self) -> Quantized:
        return self.layout.assemble(_all_gather(self.payload, self.split.group))


def joint_payload(shards: Iterable[QuantizedShard]) -> Tensor:
    """The payloads of these shards, one after the other."""
    return torch.cat([part.flatten().view(torch.uint8) for shard in shards for part in shard.parts])


def all_gather_quantized(
    x: Tensor, spec: Spec | Recipe | str, group: ProcessGroup, *, columnwise: bool = False
) -> Quantized:
    """Quantize the x of all ranks, seen as [M, K] and stacked in rank order. Their M may differ."""
    check_input(x)
    matrix = as_matrix(x.detach())
    return QuantizedShard(matrix, as_spec(spec), columnwise, Split.of(matrix, group)).gather()


def check_exact(spec: Spec, columnwise: bool, split: Split) -> None:
    """Refuse a split of which the columnwise copy cannot be put together from the ranks' codes."""
    if not columnwise:
        return
    # The Hadamard transform mixes the 16 values of a block.
    if isinstance(spec, NVFP4Scaling) and split.cut(16):
        raise BadInput(
            f"shards of {list(split.rows)} rows cut a block of the columnwise NVFP4 copy: "
            "every shard but the last needs a multiple of 16 rows"
        )
    per_byte = spec.format.codes_per_byte
    if split.cut(per_byte):
        raise BadInput(
            f"shards of {list(split.rows)} rows cut a byte of the columnwise {spec.format} copy: "
            f"every shard but the last needs a multiple of {per_byte} rows"
        )


def all_reduce_amax(amax: Tensor, group: ProcessGroup) -> Tensor:
    """The maximum over ranks, or NaN if any rank has one.

    MAX on floats may drop a NaN, so this reduces the bits as integers, where NaN is the largest.
    """
    bits = amax.abs().contiguous().view(torch.int32)
    dist.all_reduce(bits, dist.ReduceOp.MAX, group)
    return bits.view(torch.float32)


def all_gather_rows(x: Tensor, split: Split) -> Tensor:
    """The rows of all ranks, gathered in the dtype of x."""
    gathered = _all_gather(F.pad(x, (0, 0, 0, max(split.rows) - len(x))), split.group)
    return torch.cat([part[:rows] for part, rows in zip(gathered, split.rows, strict=True)])


def reduce_scatter_rows(x: Tensor, split: Split) -> Tensor:
    """This rank's rows of the sum of all ranks' x."""
    most = max(split.rows)
    padded = torch.cat([F.pad(part, (0, 0, 0, most - len(part))) for part in x.split(split.rows)])
    own = x.new_empty(most, x.shape[1])
    _scatter_into(own, padded, group=split.group)
    return own[: split.rows[split.group.rank()]]


def _all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    gathered = x.new_empty(group.size(), *x.shape)
    _gather_into(gathered.view(-1), x.reshape(-1), group)
    return gathered
