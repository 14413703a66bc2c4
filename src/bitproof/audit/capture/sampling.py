"""Reads a few elements of a tensor, with no communication and no wait for the device."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitproof.audit.capture import host, internals
from bitproof.audit.capture.placements import is_dtensor, placement_of
from bitproof.audit.events import Array, Sample

SIDE = 8  # the rows that are sampled of a matrix, and its columns
ELEMENTS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float4_e2m1fn_x2: "e2m1",
}
CHUNK = 2**22  # elements that are widened at a time, so that a large tensor needs no large copy
_TILE = 128  # rows. A chunk ends where a tile of scales does
Indices = tuple[tuple[int, ...] | range | None, ...]


def element_of(dtype: torch.dtype) -> str:
    return ELEMENTS.get(dtype) or str(dtype).removeprefix("torch.")


def has_memory(tensor: Tensor) -> bool:
    """Whether it is a plain, dense tensor that can be read now. Reading an XLA one would run it."""
    dispatch: object = type(tensor).__torch_dispatch__
    return (
        dispatch is Tensor.__torch_dispatch__
        and tensor.device.type not in ("meta", "xla")
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not internals.is_functional(tensor)
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


def plain(tensor: object) -> Tensor | None:
    """The floats inside any wrappers that only hold them, detached. None if there are none."""
    if not isinstance(tensor, Tensor) or is_dtensor(tensor):
        return None
    if not tensor.is_floating_point() or nn.parameter.is_lazy(tensor):
        return None
    if has_memory(tensor):
        return tensor.detach() if tensor.itemsize > 1 else None
    if type(tensor) in (Tensor, nn.Parameter):
        return None
    if hasattr(tensor, "trigger_wait"):  # the result of a collective
        return plain(internals.awaited(tensor))
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    inner = [getattr(tensor, name) for name in dict.fromkeys([*names, *vars(tensor)])]
    like = tensor.shape, tensor.dtype
    inner = [t for t in inner if isinstance(t, Tensor) and (t.shape, t.dtype) == like]
    return plain(inner[0]) if len(inner) == 1 else None


def local(tensor: object) -> Tensor | None:
    """What this rank holds of it."""
    return plain(internals.local_tensor(tensor) if is_dtensor(tensor) else tensor)


def chunks(length: int, depth: int) -> Iterator[slice]:
    step = max(CHUNK // max(depth, 1) // _TILE, 1) * _TILE
    return (slice(start, start + step) for start in range(0, max(length, 1), step))


@lru_cache(4096)
def lines(length: int, count: int = SIDE, turn: int | None = None) -> Array:
    """Which of so many rows are sampled, in rising order.

    With no turn they are the first, the last and some between. Each turn gives other ones.
    """
    if length <= count:
        return np.arange(length)
    if turn is not None:
        return np.sort(np.random.default_rng([length, turn]).choice(length, count, replace=False))
    inner = 1 + np.random.default_rng(length).choice(length - 2, count - 2, replace=False)
    return np.sort([0, *inner, length - 1])


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


@lru_cache(1024)
def grids(shape: tuple[int, ...], turn: int) -> tuple[Array, Array, Array]:
    """The rows [2, r] and columns [2, c] of the two grids, and which elements are no repeats."""
    length, width = as_matrix(shape)
    count = SIDE if len(shape) > 1 else SIDE**2
    rows, columns = (np.stack([lines(n, count), lines(n, count, turn)]) for n in (length, width))
    distinct = np.ones((2, rows.shape[1], columns.shape[1]), bool)
    distinct[1] = ~np.outer(np.isin(rows[1], rows[0]), np.isin(columns[1], columns[0]))
    return rows, columns, distinct


@lru_cache(128)
def _signs(length: int, seed: int, held: Any, lane: Any) -> Tensor:
    random = np.random.default_rng([length, seed, 1])
    bits = random.integers(2, size=(length, SIDE), dtype=np.int8)
    if length <= SIDE:  # so few rows may repeat by chance, and hide a part. Hadamard's cannot
        places = np.bitwise_and.outer(random.permutation(SIDE)[:length], random.permutation(SIDE))
        ones = np.unpackbits(places.astype(np.uint8)[..., None], axis=-1).sum(-1)
        bits = (ones % 2).astype(np.int8) ^ bits[:, :1]
    bits = bits if held is None else bits[_held_lines(*held)]
    return host.upload((2 * bits - 1).astype(np.float32), lane[0])


def signs(length: int, seed: int, device: torch.device) -> Tensor:
    """[length, 8] random signs, which are the same on every rank."""
    return _signs(length, seed, None, host.lane(device))


@lru_cache(1024)
def _lines_on(length: int, count: int, turn: int | None, lane: Any) -> Tensor:
    return host.upload(lines(length, count, turn), lane[0])


def lines_on(
    device: torch.device, length: int, count: int = SIDE, turn: int | None = None
) -> Tensor:
    return _lines_on(length, count, turn, host.lane(device))


@lru_cache(256)
def _held_lines(shape: tuple[int, ...], indices: Indices) -> Array:
    """The flat indices within `shape` that a shard holds."""
    flat = np.zeros(1, int)
    for size, held in zip(shape, indices, strict=True):
        axis = np.arange(size) if held is None else np.array(held, int)
        flat = np.add.outer(flat * size, axis).ravel()
    return flat


def forget() -> None:
    """Free what is cached, on devices too. Later steps have other turns."""
    for cached in (_signs, _lines_on, _plan, lines, grids):
        cached.cache_clear()


@dataclass(frozen=True)
class Part:
    """What this rank holds of a tensor."""

    values: Tensor
    shape: tuple[int, ...]  # of the whole
    indices: Indices | None = None  # that it holds along each dimension, if it is a shard
    start: int | None = None  # of its first element, if it is a flat slice
    share: float = 1.0  # the whole is the sum of `share * values` over the ranks that hold it
    partial: bool = False
    occupied: Tensor | None = None  # if it is sparse, the rows that `values` has, in rising order

    @property
    def shard(self) -> str:
        if self.start is not None:
            return f"{self.start}+{self.values.numel()}"
        return "" if self.indices is None else f"{zlib.crc32(repr(self.indices).encode()):08x}"

    def own(self) -> "Part":
        """The local tensor, taken as a whole one."""
        return self if self.indices is None else Part(self.values, tuple(self.values.shape))

    def sample(
        self,
        turn: int = 0,
        *,
        summand: bool = False,
        sketch: bool = False,
        row: Tensor | None = None,
    ) -> Sample:
        """A `summand` is this rank's share of a sum over all ranks. A partial tensor is one.

        `row` takes the place of the moving grid's first row.
        """
        span = None if self.start is None else (self.start, self.values.numel())
        lane = host.lane(self.values.device)
        positions, held = _plan(self.shape, self.indices, span, turn, lane)
        if row is not None:
            width = as_matrix(self.shape)[1]
            positions = positions.clone()
            positions[1, 0] = row.to(positions.device) * width + positions[1, 0] % width
        if held.any() and self.values.numel():
            values = host.download(self._take(positions))
        else:
            values = np.zeros(held.shape, host.numpy_dtype(self.values.dtype))
        share = self.share if summand or self.partial else 1.0
        whole = not self.shard and self.share == 1 and not self.partial
        fraction = self.values.numel() / max(math.prod(self.shape), 1) if self.shard else 1.0
        sums = self.projections() if sketch else None
        return Sample(values, held, share, sums, self.shard, whole, fraction)

    def busiest_row(self) -> Tensor | None:
        """A row that is not zero, if any is. Most rows of an embedding's gradient are zero."""
        if len(self.shape) < 2 or not self.values.numel():
            return None
        row = self._matrix().amax(1).argmax()
        return row if self.occupied is None else torch.take(self.occupied, row)

    def totals(self) -> Array:
        """As `events.Gradient.totals` lists them."""
        if not self.values.numel():
            return np.zeros(4)
        amax = torch.stack(self.values.aminmax()).abs().max()
        sums = [
            torch.stack([
                (rows.abs() == amax).sum(dtype=rows.dtype),
                rows.square().sum(),
                rows.sum(1).square().sum(),
            ])
            for rows in self._widened()
        ]  # fmt: skip
        return host.download(torch.cat([amax[None], torch.stack(sums).sum(0)]))

    def _take(self, positions: Tensor) -> Tensor:
        if self.occupied is None:
            return torch.take(self.values, positions)
        width = as_matrix(self.shape)[1]
        at = torch.searchsorted(self.occupied, positions // width).clamp(max=len(self.occupied) - 1)
        found = torch.take(self.values, at * width + positions % width)
        return found.where(self.occupied[at] == positions // width, 0)

    def projections(self) -> Array:
        if not self.values.numel():
            return np.zeros((SIDE, SIDE), np.float32)
        if self.start is not None:
            return self._in_rows(self.start).projections()
        split = 1 if len(self.shape) > 1 else 0
        wide = torch.promote_types(self.values.dtype, torch.float32)
        sides = []
        for seed, dims in enumerate((slice(split), slice(split, None))):
            held = self.indices and (self.shape[dims], self.indices[dims])
            length = as_matrix(self.shape)[seed]
            sides.append(_signs(length, seed, held, host.lane(self.values.device)).to(wide))
        left = sides[0] if self.occupied is None else sides[0][self.occupied]
        return host.download((torch.cat([sides[1].T @ c.T for c in self._widened()], 1) @ left).T)

    def _in_rows(self, start: int) -> "Part":
        """A flat slice as a shard of whole rows, with zeros where it has no element."""
        if len(self.shape) < 2:
            return Part(self.values, self.shape, (range(start, start + self.values.numel()),))
        length, width = as_matrix(self.shape)
        padded = nn.functional.pad(
            self.values, (start % width, -(start + len(self.values)) % width)
        )
        rows = range(start // width, start // width + len(padded) // width)
        return Part(padded.view(-1, width), (length, width), (rows, None))

    def _matrix(self) -> Tensor:
        return self.values.reshape(as_matrix(tuple(self.values.shape)))

    def _widened(self) -> Iterator[Tensor]:
        matrix = self._matrix()
        wide = torch.promote_types(matrix.dtype, torch.float32)
        return (matrix[rows].to(wide) for rows in chunks(*matrix.shape))


def part_of(tensor: Any) -> Part | None:
    """None if the tensor cannot be read."""
    if not isinstance(tensor, Tensor):
        return None
    shape = tuple(tensor.shape) if not nn.parameter.is_lazy(tensor) else ()
    if tensor.is_sparse and tensor.is_floating_point():
        if tensor.sparse_dim() != 1 or len(shape) < 2:
            return None
        merged = tensor.detach().coalesce()
        return Part(merged.values(), shape, occupied=merged.indices()[0])
    if (values := local(tensor)) is None:
        return None
    if not is_dtensor(tensor):
        return Part(values, shape)
    if (placement := placement_of(tensor)) is None:
        return None
    indices, share, partial = placement
    sizes = tuple(n if held is None else len(held) for n, held in zip(shape, indices, strict=True))
    if values.shape != sizes and (values.numel() or all(sizes)):
        return None
    sharded = any(held is not None for held in indices)
    return Part(values.reshape(sizes), shape, indices if sharded else None, None, share, partial)


def sample(tensor: object, turn: int = 0) -> Sample | None:
    """The sample of the whole tensor, as far as this rank holds it."""
    part = part_of(tensor)
    return None if part is None or part.partial else part.sample(turn)


def sample_local(tensor: object, turn: int = 0) -> Sample | None:
    """The sample of this rank's own part."""
    part = part_of(tensor)
    return None if part is None else part.own().sample(turn)


def row_sums(values: Tensor) -> Array:
    """A few sums with random signs, of an activation whose rows are along its last dimension."""
    matrix = values.flatten(0, -2) if values.ndim > 1 else values
    return Part(matrix, tuple(matrix.shape)).projections()


def extremes(values: Tensor) -> Array:
    """The least and the greatest element. Both are NaN if any element is."""
    return host.download(torch.stack(values.aminmax())) if values.numel() else np.zeros(2)


@lru_cache(1024)
def _plan(
    shape: tuple[int, ...],
    indices: Indices | None,
    span: tuple[int, int] | None,
    turn: int,
    lane: Any,
) -> tuple[Tensor, Array]:
    """The flat positions of the grids' elements in the local tensor, and which it holds."""
    rows, columns, held = grids(shape, turn)
    width = as_matrix(shape)[1]
    if indices is not None:
        split = 1 if len(shape) > 1 else 0
        own_rows = _held_lines(shape[:split], indices[:split])
        own_columns = _held_lines(shape[split:], indices[split:])
        held = held & np.isin(rows, own_rows)[:, :, None] & np.isin(columns, own_columns)[:, None]
        rows, columns = np.searchsorted(own_rows, rows), np.searchsorted(own_columns, columns)
        width = len(own_columns)
    positions = rows[:, :, None] * width + columns[:, None]
    if span is not None:
        positions = positions - span[0]
        held = held & (positions >= 0) & (positions < span[1])
    return host.upload(np.where(held, positions, 0), lane[0]), held
