"""Traces a kernel, and runs it on torch's threads."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, get_args

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from bitproof.quant.cpu import LANES, machine
from bitproof.quant.cpu.lanes import BUILDER, I64, Value, loop, minimum
from bitproof.quant.cpu.matrix import Matrix, Scalars

GRAIN = 2**16  # elements that a thread takes at a time; less work than this runs on one thread
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Layout = torch.dtype | type[int] | None  # an argument's type: a matrix's dtype, int, or absent
_compiling = threading.Lock()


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
        # items, the items to take at a time, and then the arguments.
        words = [0, items, grain]
        layouts: list[_Layout] = []
        ragged = False
        for argument, scalar in zip(arguments, self.scalar, strict=False):
            if isinstance(argument, Tensor):
                rows, columns = argument.shape
                assert argument.is_cpu
                assert argument.is_contiguous()
                words += argument.data_ptr(), rows, columns
                layouts.append(argument.dtype)
                ragged |= not scalar and columns % LANES != 0
            else:
                words += [] if argument is None else [argument]
                layouts.append(None if argument is None else int)
        key = target(), ragged, *layouts, *constants.items()
        if key not in self.variants:
            with _compiling:
                source = str(self._trace(layouts, ragged, constants))
                self.variants[key] = _Entry(machine.load(source, *target())[0])
        entry = self.variants[key]
        packed = (ctypes.c_int64 * len(words))(*words)
        if items > grain and torch.get_num_threads() > 1 and (team := _openmp()):
            team(entry, packed, torch.get_num_threads(), 0)
        else:
            entry(packed)

    def _trace(self, layouts: list[_Layout], ragged: bool, constants: dict[str, Any]) -> Any:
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
        return module


def run_empty_kernel() -> None:
    """Compile and call a function that does nothing. This raises if LLVM does not work here."""
    with _compiling:
        address, _ = machine.load("define void @entry(ptr %words) { ret void }", *target())
    _Entry(address)(None)


@cache
def _openmp() -> Any:
    """The function behind `#pragma omp parallel` in torch's OpenMP runtime, if it has one.

    Threads of our own would compete for the cores with torch's, which spin while they are idle.
    """
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if team is not None:
        team.argtypes = _Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        team.restype = None
    return team
