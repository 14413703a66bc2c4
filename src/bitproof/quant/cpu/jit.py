"""Traces a kernel, and runs it on torch's threads."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from bitproof.quant.cpu import LANES, machine
from bitproof.quant.cpu.lanes import BUILDER, F32, I32, I64, Value, loop, minimum, when
from bitproof.quant.cpu.matrix import Matrix, Scalars
from bitproof.quant.cpu.threads import Entry, run_on_all
from bitproof.quant.forking import NO_FORK
from bitproof.quant.memory import is_dense
from bitproof.quant.subnormals import is_flushing, warn_of_flushing

GRAIN = 2**16  # elements that a thread takes at a time; less work than this runs on one thread
_Layout = torch.dtype | type[int] | None  # an argument's type: a matrix's dtype, int, or absent
_PROBE = 3  # the index of the word in which a thread reports that it flushes subnormals


@cache
def target() -> tuple[str, str]:
    """LLVM's name for the CPU, and its features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


class Kernel:
    """Turns `body(item, *arguments, **constants)` into a parallel loop over independent items.

    Arguments are contiguous matrices, integers or None. A variant is compiled on first use for
    each combination of argument types and constants.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        hints = list(body.__annotations__.values())[1:]
        self.scalar = [Scalars in (hint, *get_args(hint)) for hint in hints]
        self.variants: dict[Any, Any] = {}

    def __call__(
        self, items: int, cost: int, *arguments: Tensor | int | None, **constants: Any
    ) -> None:
        """Run the body for each item below `items`. One item has about `cost` elements."""
        grain = -(-GRAIN // max(cost, 1))
        # The compiled code takes one array of 64-bit words: the next item to do, the number of
        # items, the items to take at a time, the probe, and then the arguments.
        words = [0, items, grain, 1]
        layouts: list[_Layout] = []
        ragged = False
        for argument, scalar in zip(arguments, self.scalar, strict=False):
            if isinstance(argument, Tensor):
                rows, columns = argument.shape
                words += _address(argument), rows, columns
                layouts.append(argument.dtype)
                ragged |= not scalar and columns % LANES != 0
            else:
                words += [] if argument is None else [argument]
                layouts.append(None if argument is None else int)
        key = target(), ragged, *layouts, *constants.items()
        if (entry := self.variants.get(key)) is None:
            variant = self.body.__module__, self.body.__name__, key
            trace = partial(self._trace, layouts, ragged, constants)
            with NO_FORK:
                entry = self.variants[key] = Entry(machine.load(variant, trace, *target()))
        packed = (ctypes.c_int64 * len(words))(*words)
        if items <= grain:
            entry(packed)
            return
        run_on_all(entry, packed)
        # A thread keeps the mode in which it was started, even after the caller has left that mode.
        if not packed[_PROBE] and not is_flushing():
            warn_of_flushing("torch's worker threads flush")

    def _trace(self, layouts: list[_Layout], ragged: bool, constants: dict[str, Any]) -> str:
        """Build the IR. Each thread takes `grain` items from the counter until none is left."""
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "entry")
        builder = ir.IRBuilder(function.append_basic_block())
        (words,) = function.args
        start, draw, work, done = (function.append_basic_block() for _ in range(4))
        builder.branch(start)
        builder.position_at_end(start)
        token = BUILDER.set(builder)
        try:
            given = (Value(builder.load(builder.gep(words, [I64(i)]))) for i in range(1, 2**10))
            items = next(given)
            grain = next(given)
            smallest = next(given).to(I32).view(F32)  # as a float32, the probe is a subnormal
            with when((smallest + smallest).view(I32).equals(0)):
                builder.store(I64(0), builder.gep(words, [I64(_PROBE)]))
            arguments: list[Matrix | Value | None] = []
            for layout in layouts:
                if isinstance(layout, torch.dtype):
                    arguments.append(Matrix(next(given), next(given), next(given), layout, ragged))
                else:
                    arguments.append(next(given) if layout else None)
            builder.branch(draw)
            builder.position_at_end(draw)
            first = Value(builder.atomic_rmw("add", words, grain.ir, "monotonic"))
            builder.cbranch((first < items).ir, work, done)
            builder.position_at_end(work)
            for item in loop(first, minimum(first + grain, items)):
                self.body(item, *arguments, **constants)
            builder.branch(draw)
            builder.position_at_end(done)
            builder.ret_void()
        finally:
            BUILDER.reset(token)
        return str(module)


def _address(matrix: Tensor) -> int:
    """The address of the elements. A kernel checks nothing, and reads whatever it finds there."""
    if not (matrix.is_cpu and is_dense(matrix) and matrix.is_contiguous()):
        raise RuntimeError(
            f"a CPU kernel cannot read this {type(matrix).__name__} on {matrix.device}: "
            "it needs plain, contiguous values in host memory"
        )
    held = matrix.untyped_storage().nbytes()
    if held < matrix.storage_offset() * matrix.itemsize + matrix.nbytes:
        raise RuntimeError(
            f"a tensor of shape {list(matrix.shape)} has a storage of only {held} bytes. Its "
            "memory has been freed, as FSDP frees that of a gathered weight"
        )
    return matrix.data_ptr()


def run_empty_kernel() -> None:
    """Compile and call a function that does nothing. This raises if LLVM does not work here."""
    source = "define void @entry(ptr %words) { ret void }"
    with NO_FORK:
        address = machine.load(source, lambda: source, *target())
    Entry(address)(None)
