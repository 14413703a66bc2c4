"""The few places where an audit takes hold of torch. They cost next to nothing.

All else starts with the first optimizer or backward pass, so a process that does not train is left
alone.
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bitproof.audit.history import History
from bitproof.audit.loads import Loads
from bitproof.audit.settings import Settings
from bitproof.audit.startup import after_import

if TYPE_CHECKING:
    from bitproof.audit.session import Session

_PLANNER = "torch.distributed.checkpoint.default_planner"


class Attachment:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.history = History()
        self.loads = Loads()
        self.session: Session | None = None
        self.errors: list[str] = []  # of the audit itself
        self._patches = ExitStack()
        self._building = self._patches.enter_context(ExitStack())
        self._watch_building()
        self._watch_training()
        self._watch_loading()
        os.register_at_fork(after_in_child=self._forked)

    def start(self) -> "Session":
        if self.session is None:
            from bitproof.audit.session import Session

            self.session = Session(self)
            self.session.begin()
        return self.session

    def model_is_built(self) -> None:
        self._building.close()

    def detach(self) -> None:
        self._patches.close()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error of the audit's ends the audit, and not the run. Nor may its NumPy warn there."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.crashed(error)

    def crashed(self, error: Exception) -> None:
        self.errors.append("".join(traceback.format_exception(error)))
        if self.session and len(self.errors) == 1:
            self.session.abandon()

    def _forked(self) -> None:
        """A data loader's worker is not audited. A child that trains starts its own session."""
        if self.session:
            self.session.watcher.watch(False, for_good=True)
            self.session = None

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` takes the original function, and then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.errors:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        self._patches.callback(setattr, owner, name, original)

    def _after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """`note` takes the result of each call, and then its arguments."""

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self.guard():
                note(result, *args, **kwargs)
            return result

        self._wrap(owner, name, call)

    def _watch_building(self) -> None:
        for register, note in (
            (modules.register_module_parameter_registration_hook, self.history.parameter_set),
            (modules.register_module_module_registration_hook, self.history.module_set),
        ):
            self._building.enter_context(register(functools.partial(self._note_building, note)))

    def _note_building(self, note: Callable[..., None], *args: Any) -> None:
        if not torch.compiler.is_compiling():
            with self.guard():
                note(*args)

    def _watch_training(self) -> None:
        def backward(run: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as watched:
                if kwargs.get("accumulate_grad"):
                    with self.guard():
                        watched.enter_context(self.start().backward(roots, args[0], args[3]))
                return run(roots, *args, **kwargs)

        def clip(run: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            with ExitStack() as watched:
                if self.session:
                    with self.guard():
                        watched.enter_context(self.session.clipping(tensors, max_norm))
                return run(tensors, max_norm, *args, **kwargs)

        @_disable_dynamo
        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            with self.guard():
                return None if self.errors else self.start().before_step(optimizer, args, kwargs)

        @_disable_dynamo
        def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if self.session and not self.errors:
                with self.guard():
                    self.session.after_step(optimizer)

        self._after(Optimizer, "__init__", lambda _, made, *a, **k: self.start().meet(made))
        self._wrap(torch.autograd, "_engine_run_backward", backward)
        self._wrap(nn.utils.clip_grad, "_clip_grads_with_norm_", clip)
        self._wrap(nn.utils, "clip_grads_with_norm_", clip)
        self._patches.enter_context(register_optimizer_step_pre_hook(before_step))
        self._patches.enter_context(register_optimizer_step_post_hook(after_step))

    def _watch_loading(self) -> None:
        loads = self.loads

        def load_module(run: Any, module: nn.Module, state_dict: Any, *args: Any, **k: Any) -> Any:
            with self.guard():
                loads.module_loading(module, state_dict)
            return run(module, state_dict, *args, **k)

        def loaded(_: None, optimizer: Optimizer, state_dict: Any) -> None:
            # accelerate moves a new optimizer to its device by loading its own state dict.
            frames = (frame for frame, _ in traceback.walk_stack(None))
            wrapping = "AcceleratedOptimizer.__init__"
            if not any(frame.f_code.co_qualname == wrapping for frame in frames):
                loads.optimizer_loaded(optimizer, state_dict)

        def planned(_: object, planner: Any) -> None:
            loads.shards_read(planner.metadata.state_dict_metadata, planner.state_dict)

        def watch_planner() -> None:
            self._after(sys.modules[_PLANNER].DefaultLoadPlanner, "create_local_plan", planned)

        self._after(torch, "load", lambda content, *a, **k: loads.file_read(content))
        self._wrap(nn.Module, "load_state_dict", load_module)
        self._after(Optimizer, "state_dict", lambda state, own: loads.optimizer_saved(own, state))
        self._after(Optimizer, "load_state_dict", loaded)
        self._patches.callback(after_import(_PLANNER, watch_planner))
