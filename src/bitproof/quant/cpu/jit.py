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

from bitproof.quant.cpu import machine
from bitproof.quant.cpu.lanes import BUILDER, I64, LANES, Value, loop, minimum
from bitproof.quant.cpu.matrix import Matrix, Scalars

GRAIN = 2**16  # elements that a thread takes at a time
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Layout = torch.dtype | type[int] | None
_compiling = threading.Lock()


@cache
def target() -> tuple[str, str]:
    """LLVM's name for the CPU, and its features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


class Kernel:
    """Decorates `body(item, *arguments, **constants)`, the work for one of many independent items.

    Arguments are contiguous matrices, integers or None. Each set of constants is compiled apart.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        hints = list(body.__annotations__.values())[1:]
        self.scalar = [Scalars in (hint, *get_args(hint)) for hint in hints]
        self.variants: dict[Any, Any] = {}

    def __call__(
        self, items: int, cost: int, *arguments: Tensor | int | None, **constants: Any
    ) -> None:
        """`cost` is about the number of elements in one item."""
        grain = -(-GRAIN // max(cost, 1))
        words, layouts, ragged = [0, items, grain], list[_Layout](), False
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
        entry, packed = self.variants[key], (ctypes.c_int64 * len(words))(*words)
        if items > grain and torch.get_num_threads() > 1 and (team := _openmp()):
            team(entry, packed, torch.get_num_threads(), 0)
        else:
            entry(packed)

    def _trace(self, layouts: list[_Layout], ragged: bool, constants: dict[str, Any]) -> Any:
        """Each thread draws `grain` items from the counter in word 0, until none is left."""
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "entry")
        builder, (words,) = ir.IRBuilder(function.append_basic_block()), function.args
        start, draw, work, done = (function.append_basic_block() for _ in range(4))
        builder.branch(start)
        builder.position_at_end(start)
        token = BUILDER.set(builder)
        try:
            given = (Value(builder.load(builder.gep(words, [I64(i)]))) for i in range(1, 2**10))
            items, grain, arguments = next(given), next(given), list[Matrix | Value | None]()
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


@cache
def _openmp() -> Any:
    """`#pragma omp parallel` in torch's runtime. Threads of our own would fight its idle ones."""
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if team is not None:
        team.argtypes, team.restype = (_Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return team
