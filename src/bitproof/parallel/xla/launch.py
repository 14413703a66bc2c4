"""Starts one rank for each XLA device, and passes values between the ranks."""

import io
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, Literal, TypeVar

import torch

from bitproof.devices import find_xla, xla_platform
from bitproof.errors import BadInput, brief
from bitproof.quant.derivatives import first_order

T = TypeVar("T")
_TOO_LARGE = 2**31 - 1  # bytes. A size travels as an int32


def launch(function: Callable[..., object], *args: Any, start_method: str = "spawn") -> None:
    """Call `function(*args)` on every device of this host. Both must be picklable.

    Each TPU chip gets a process. The CPU's devices (CPU_NUM_DEVICES) are threads of one process.
    """
    spawn(_run, function, args, start_method=start_method)


def spawn(function: Callable[..., object], *args: Any, start_method: str) -> None:
    """As `launch`, but `function` first gets the device's index, and must call `in_turns`."""
    find_xla()
    import torch_xla

    if on_cpu():
        # A rank that waits in a collective holds one of XLA's threads. By default XLA has only one
        # for each core, which may be fewer than the ranks.
        threads = max(int(os.environ.get("CPU_NUM_DEVICES", 1)), os.cpu_count() or 1)
        for name in ("XLA_THREAD_POOL_SIZE", "PJRT_NPROC"):
            os.environ.setdefault(name, str(threads))
    torch_xla.launch(function, args=args, start_method=start_method)


def _run(index: int, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    with in_turns():
        function(*args)


def on_cpu() -> bool:
    return xla_platform() == "CPU"


def set_matmul_precision(level: Literal["high", "highest"]) -> None:
    """Call this before the first graph. By default a TPU rounds float32 operands to bf16.

    `high` keeps about 14 bits of each product, and `highest` about 22.
    """
    from torch_xla import backends

    with _setup:  # ranks may be threads, and torch-xla advises against setting it twice
        if backends.get_mat_mul_precision() != level:
            backends.logger.setLevel(logging.ERROR)  # it gives that advice on the first call too
            backends.set_mat_mul_precision(level)


_setup = threading.Lock()


@contextmanager
def in_turns() -> Iterator[None]:
    """A rank uses its device inside this context. It has an effect only on several CPU devices."""
    import torch_xla.runtime as xr

    with _setup:
        shared = on_cpu() and xr.addressable_device_count() > 1
        turns = _turns(xr.addressable_device_count()) if shared else None
    with turns.take() if turns else nullcontext():
        yield


class _Turns:
    """Runs the threads of the CPU's devices one at a time, from one `torch_xla.sync` to the next.

    On the CPU, a collective joins only ranks that run the very same executable. Threads that reach
    a graph at the same time each compile their own, and then wait for ever. When they take turns,
    the first thread compiles the graph and the others find it in the cache. Taking turns also stops
    the threads from racing on torch-xla's global flag for activation checkpointing.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrivals = 0  # calls of `meet`, by all ranks
        self.ended = 0  # ranks that have left `take`
        self.failure: str | None = None
        self.turn = threading.Condition(threading.Lock())

    @contextmanager
    def take(self) -> Iterator[None]:
        with self.turn:
            try:
                yield
            except BaseException as error:
                self.failure = self.failure or brief(error)
                raise
            finally:
                self.ended += 1
                if self.ended == self.count:
                    self.arrivals = 0
                    self.ended = 0
                    self.failure = None
                self.turn.notify_all()

    def meet(self) -> None:
        """A barrier: give up the turn until every rank has arrived, or one has ended."""
        goal = (self.arrivals // self.count + 1) * self.count
        self.arrivals += 1
        self.turn.notify_all()
        self.turn.wait_for(lambda: self.arrivals >= goal or self.ended)
        if self.arrivals < goal and self.failure:
            raise RuntimeError(f"another rank failed with {self.failure}")


@cache
def _turns(count: int) -> _Turns:
    """Replace the private function behind `torch_xla.sync`, for the rest of the process."""
    from torch_xla import _XLAC

    turns = _Turns(count)
    start_graph = _XLAC._xla_step_marker

    def start_together(*args: Any, **kwargs: Any) -> None:
        turns.meet()  # XLA aborts the process if a rank is 10 s late for a collective
        start_graph(*args, **kwargs | {"wait": False})
        turns.meet()  # a rank that waited for its result first would never give up its turn
        _XLAC._xla_wait_device_ops([])

    _XLAC._xla_step_marker = start_together
    return turns


def exchange(value: T) -> list[T]:
    """Return every rank's value, in rank order. This is also a barrier, and runs the graph."""
    import torch_xla.runtime as xr

    if xr.world_size() == 1:
        return [value]
    buffer = io.BytesIO()
    torch.save(value, buffer)
    data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    size = torch.tensor([min(len(data), _TOO_LARGE)], dtype=torch.int32)
    sizes = _gather(size).flatten().tolist()
    if max(sizes) == _TOO_LARGE:
        raise BadInput("a value of 2 GiB or more cannot pass between XLA ranks: use a file")
    # XLA compiles a graph for each distinct length, so pad to a power of two.
    padded = torch.nn.functional.pad(data, (0, 2 ** max(sizes).bit_length() - len(data)))
    rows = _gather(padded.view(torch.int32)).view(torch.uint8)
    files = (io.BytesIO(row[:n].numpy().tobytes()) for row, n in zip(rows, sizes, strict=True))
    return [torch.load(file, weights_only=False) for file in files]  # from this job's own ranks


class Gather(torch.autograd.Function):
    """A differentiable all-gather along the first dimension.

    torch-xla's own version always pins layouts, which XLA's CPU compiler cannot do.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        import torch_xla.core.xla_model as xm
        import torch_xla.runtime as xr

        ctx.rows = slice(xr.global_ordinal() * len(x), (xr.global_ordinal() + 1) * len(x))
        return xm.all_gather(x, pin_layout=not on_cpu())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor | None:
        import torch_xla.core.xla_model as xm

        total = xm.all_reduce(xm.REDUCE_SUM, grad.detach().float(), pin_layout=not on_cpu())
        return first_order(total[ctx.rows].to(grad.dtype), grad)


def _gather(x: torch.Tensor) -> torch.Tensor:
    import torch_xla

    gathered = Gather.apply(x[None].to(torch_xla.device()))
    torch_xla.sync()
    return gathered.cpu()


def together(action: Callable[[], T]) -> T:
    """Call `action` on every rank. If it raises on one, all raise, so none is left waiting."""
    try:
        result = action()
    except Exception as error:
        exchange(error)
        raise
    errors: list[Exception | None] = exchange(None)
    for elsewhere in filter(None, errors):
        raise elsewhere
    return result
