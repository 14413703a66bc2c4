"""A contiguous matrix, as a kernel sees it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from bitproof.quant.cpu import LANES
from bitproof.quant.cpu.lanes import (
    BUILDER,
    F32,
    F64,
    I8,
    I16,
    I32,
    Operand,
    Value,
    constant,
    intrinsic,
    listed,
    minimum,
    vector,
    where,
)

# Bit patterns and masks of a float32.
INFINITY = 0x7F800000  # the magnitude of any NaN is greater
MAGNITUDE = 0x7FFFFFFF  # all but the sign
FRACTION = 0x7FFFFF  # the mantissa field
_AHEAD = 2048  # bytes to prefetch ahead; the CPU's own prefetcher stops at the end of each page
_KINDS = {
    torch.uint8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.bfloat16: I16,
    torch.float32: F32,
    torch.float64: F64,
}


@dataclass(frozen=True)
class Matrix:
    """Loads and stores at [row, column], with no bounds check. bfloat16 is seen as float32.

    A matrix is `ragged` if its width is no multiple of LANES. Lanes past the end of a row are then
    masked: they load as 0, and are not stored.
    """

    address: Value
    rows: Value
    columns: Value
    dtype: torch.dtype
    ragged: bool

    def __getitem__(self, index: tuple[Operand, Operand]) -> Value:
        return self.load(*index, lanes=0)

    def __setitem__(self, index: tuple[Operand, Operand], value: Value) -> None:
        """Store a scalar, or a vector that starts at the index."""
        if self.dtype == torch.bfloat16:
            bits = value.view(I32)
            nearest = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
            value = where((bits & MAGNITUDE) > INFINITY, 0x7FC0, nearest)
        value = value.to(_KINDS[self.dtype])
        pointer = self._pointer(*index, value.lanes)
        if self.ragged and value.lanes:
            arguments = value.ir, pointer, I32(1), self._inside(index[1], value.lanes)
            intrinsic(self._masked("store", value.lanes), ir.VoidType(), *arguments)
        else:
            BUILDER.get().store(value.ir, pointer, align=1)

    def load(self, row: Operand, column: Operand, lanes: int = LANES) -> Value:
        kind = vector(_KINDS[self.dtype], lanes)
        pointer = self._pointer(row, column, lanes)
        if self.ragged and lanes:
            arguments = pointer, I32(1), self._inside(column, lanes), kind(None)
            value = Value(intrinsic(self._masked("load", lanes), kind, *arguments))
        else:
            value = Value(BUILDER.get().load(pointer, align=1))
        return (value.to(I32) << 16).view(F32) if self.dtype == torch.bfloat16 else value

    def at(self, row: Operand, column: Operand) -> "Matrix":
        """A view that starts at this element, so that a loop computes its address only once."""
        offset = (self.columns * row + column) * self.dtype.itemsize
        return replace(self, address=self.address + offset)

    def prefetch(self, row: Operand, column: Operand) -> None:
        """Prefetch the memory a little past this element. That may lie outside the matrix."""
        builder = BUILDER.get()
        start = builder.bitcast(self._pointer(row, column, 0), I8.as_pointer())
        ahead = builder.gep(start, [I32(_AHEAD)])
        intrinsic("llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))

    def _pointer(self, row: Operand, column: Operand, lanes: int) -> Any:
        builder = BUILDER.get()
        kind = _KINDS[self.dtype]
        first = builder.inttoptr(self.address.ir, kind.as_pointer())
        element = builder.gep(first, [(self.columns * row + column).ir])
        return builder.bitcast(element, vector(kind, lanes).as_pointer())

    def _inside(self, column: Operand, lanes: int) -> Any:
        left = minimum(self.columns - constant(column), lanes).to(I32)
        return (Value(listed(I32, tuple(range(lanes)))) < left).ir

    def _masked(self, verb: str, lanes: int) -> str:
        return f"llvm.masked.{verb}.v{lanes}{_KINDS[self.dtype].intrinsic_name}.p0"


class Scalars(Matrix):
    """Annotates a kernel argument that needs no masked vectors, so its width adds no variant."""
