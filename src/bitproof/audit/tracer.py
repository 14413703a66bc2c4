"""Follows a run through torch: which module is running, and which GEMMs belong to which layer.

It adds no node to the autograd graph, and compiled code sees nothing of it. So the run computes
the bits that it would without it. Subclasses say what to do with what it sees.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode

from bitproof.audit import graph
from bitproof.audit.linear import Linear, as_linear
from bitproof.audit.operators import GEMMS, Gemm
from bitproof.audit.origins import Origins
from bitproof.audit.sampling import has_memory, unobserved

_EVALUATIONS = 4  # calls of a model without gradients that are watched in one step


@dataclass(eq=False)
class Call:
    """One call of a module, from its forward pass to its backward pass."""

    module: nn.Module
    linear: Linear | None  # None if it is no linear layer
    start: int  # the sequence number of the first autograd node that it may make
    recomputed: bool  # activation checkpointing runs it again
    operators: set[str] = field(default_factory=set)  # those that a linear layer ran forward
    running: bool = True  # its forward pass has not returned
    multiplied: bool = False
    kept: Any = None  # for the subclass


class Tracer:
    def __init__(self) -> None:
        self.active = False
        self.origins = Origins()
        self.operators: set[str] = set()  # the names of all that ran
        self._mode = _Mode(self)
        self._module_hooks: ExitStack | None = None
        self._thread = threading.local()
        self._evaluations: Counter[int] = Counter()
        self._muted: Call | None = None

    def is_layer(self, module: nn.Module) -> Linear | None:
        return as_linear(module)

    def entered(self, module: nn.Module) -> None:
        """A module was called from outside any other."""

    def before_gemm(self, gemm: Gemm, call: Call | None) -> Callable[[Tensor], None] | None:
        """Returns what to do with the GEMM's result."""

    def other_operator(self, name: str) -> None:
        """An operator ran outside any module, and outside backward."""

    def forward(self, call: Call, x: Tensor, y: Tensor, *, alone: bool) -> None:
        """A linear layer returned y, `alone` or first in a tuple."""

    def gradient(self, call: Call, role: str, grad: Tensor | None) -> None:
        """`role` is dy, and then dgrad and wgrad. None: the layer gave autograd no gradient."""

    def elements(self, gemm: Gemm) -> tuple[str, ...]:
        """What the operands of a GEMM inside a linear layer were rounded to."""
        return gemm.elements if gemm.specs else tuple(map(self.origins.element, gemm.operands))

    def crashed(self, error: Exception) -> None:
        raise error

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.crashed(error)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.watch(True)
        try:
            yield
        finally:
            self.watch(False, for_good=True)

    def watch(self, active: bool, *, for_good: bool = False) -> None:
        """Start or stop. Each call also starts a new step."""
        self.active = active
        self._evaluations.clear()
        if active and not self._module_hooks:
            self._hook_modules()
        # Removing the hooks would make dynamo compile again. They do nothing while inactive.
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if not active and self._module_hooks and (for_good or not compiled):
            self._module_hooks.close()
            self._module_hooks = None
        self.place_mode()

    def place_mode(self) -> None:
        """Keep the mode under any of the user's, so that their `with` blocks still pair up."""
        stack = [torch._C._pop_torch_dispatch_stack(None) for _ in range(_modes())][::-1]
        theirs = [mode for mode in stack if mode is not self._mode]
        for mode in [self._mode] * self.active + theirs:
            torch._C._push_on_torch_dispatch_stack(mode)

    def _hook_modules(self) -> None:
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(self._leave)

        def before(module: nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling() and self.active:
                enter(module)

        def after(module: nn.Module, args: object, result: object) -> None:
            if not torch.compiler.is_compiling() and self.active:
                leave(module, args, result)

        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        hooks = self._module_hooks = ExitStack()
        hooks.enter_context(modules.register_module_forward_pre_hook(before))
        hooks.enter_context(modules.register_module_forward_hook(after, always_call=True))

    @property
    def _calls(self) -> list[Call]:
        return vars(self._thread).setdefault("calls", [])

    def _enter(self, module: nn.Module) -> None:
        with self.guard():
            calls = self._calls
            call = Call(module, self.is_layer(module), graph.next_node(), graph.in_backward())
            if not (calls or call.recomputed):
                self.entered(module)
                self._muted = None
                if not torch.is_grad_enabled():  # generation may call a model thousands of times
                    self._evaluations[id(module)] += 1
                    self._muted = call if self._evaluations[id(module)] > _EVALUATIONS else None
            calls.append(call)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        calls = self._calls
        if not any(call.module is module for call in calls):
            return
        while (call := calls.pop()).module is not module:
            pass  # compiled code took that module's second hook
        call.running = False
        if self._muted or not (call.linear or call.multiplied):
            self._muted = None if call is self._muted else self._muted
            return
        alone = isinstance(result, Tensor)
        y = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(y, Tensor) or _is_traced():
            return
        with self.guard():
            nodes = graph.nodes_since(y, call.start)
            for node in nodes:
                node.metadata.setdefault(self._mode, call)
            if call.linear and args and isinstance(args[0], Tensor):
                weight = call.linear.weight(module)
                self.forward(call, args[0], y, alone=alone)
                graph.hook_gradients(nodes, y, {"dgrad": args[0], "wgrad": weight}, self._to(call))

    def _to(self, call: Call) -> Callable[[str, Tensor | None], None]:
        def deliver(role: str, grad: Tensor | None) -> None:
            if self.active:
                with self.guard():
                    self.gradient(call, role, grad)

        return torch.compiler.disable(deliver)

    def _current(self) -> Call | None:
        if calls := self._calls:
            return calls[-1]
        node: Any = torch._C._current_autograd_node()
        return node and node.metadata.get(self._mode)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator on plain tensors."""
        name = operator._schema.name
        self.operators.add(name)
        call = self._current()
        if name in GEMMS:
            return self._run_gemm(operator, args, kwargs, call)
        result = operator(*args, **kwargs)
        if call and call.linear:
            with self.guard():
                self.origins.follow(name, args, result)
                call.operators.add(name)
        elif call is None:
            self.other_operator(name)
        return result

    def _run_gemm(self, operator: Any, args: Any, kwargs: Any, call: Call | None) -> Any:
        then = None
        with self.guard():
            with unobserved():
                gemm = Gemm(operator, args, kwargs)
            if all(map(has_memory, gemm.operands)) and not _is_traced():
                if call:
                    call.multiplied = True
                then = self.before_gemm(gemm, call)
        result = operator(*args, **kwargs)
        if then:
            with self.guard():
                then(result)
        return result


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self.tracer
        subclasses = [kind for kind in types if kind not in (Tensor, nn.Parameter)]
        is_operator = isinstance(func, torch._ops.OpOverload)
        if subclasses and is_operator and not {FakeTensor, FunctionalTensor} & set(subclasses):
            return NotImplemented  # the subclass goes first, and its plain tensors come back here
        if subclasses or not (is_operator and tracer.active) or tracer._muted:
            return func(*args, **(kwargs or {}))
        return tracer.run(func, args, kwargs or {})


def _modes() -> int:
    """How many modes of Python's are active, apart from those that trace."""
    stack = (
        torch._C._get_dispatch_stack_at(i) for i in range(torch._C._len_torch_dispatch_stack())
    )
    return sum(not mode.is_infra_mode() for mode in stack)


def _is_traced() -> bool:
    """Whether operators are being recorded to run later, so that their results cannot be read."""
    return bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._C._functorch.peek_interpreter_stack()
        or torch.jit.is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
