"""The audit of one process that trains. It counts the steps, and watches those that are chosen.

A step ends once every optimizer in use has stepped. In a run that has no optimizer of torch's, each
backward pass counts as a step.
"""

import os
import signal
import sys
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit import graph
from bitproof.audit.exchange import MAX_RANKS, STEP_WAIT, Exchange
from bitproof.audit.models import Models, instances, live_types
from bitproof.audit.parameters import check_history
from bitproof.audit.passes import MAX_PARAMETERS, Passes
from bitproof.audit.record import Record, Tally
from bitproof.audit.sampling import ELEMENTS, local
from bitproof.audit.steps import Steps, parameters_of
from bitproof.audit.updates import Updates, will_skip
from bitproof.audit.watcher import Watcher
from bitproof.judge.ledger import Ledger, require
from bitproof.judge.replicas import StepJudge
from bitproof.report.stack import describe_device, describe_stack
from bitproof.stored.findings import stock_findings

if TYPE_CHECKING:
    from bitproof.audit.attachment import Attachment

_NO_OPTIMIZER = "no optimizer of torch's stepped, so gradients and updates were not judged"
_NOT_STEPPED = "these optimizers get gradients, and took none of the steps that were judged"
# Classes of torch and torchft under which ranks train apart.
_AVERAGERS = ("PeriodicModelAverager", "HierarchicalModelAverager", "LocalSGD", "DiLoCo")


@dataclass(eq=False)
class _Known:
    """One optimizer."""

    reference: "weakref.ref[Optimizer]"
    label: str
    updates: Updates
    last_step: int = 0  # in which it stepped, or 0
    depth: int = 0  # a subclass's step may call that of its base
    counts: bool = True  # its current step is a real one
    begun: bool = False
    # Of its last step that was watched: the backward passes so far, and the ids of its tensors.
    passes: int = 0
    stepped: set[int] = field(default_factory=set)
    has_state: bool = False
    held: set[int] = field(default_factory=set)  # the ids of its tensors and their parameters


class Session:
    def __init__(self, attachment: "Attachment") -> None:
        self.attachment = attachment
        self.settings = attachment.settings
        self.ledger = Ledger(stock_findings())
        self.tally = Tally()
        self.models = Models()
        self.passes = Passes(self.models, attachment.guard)
        self.steps = Steps(self.ledger, self.models, self.passes)
        self.watcher = Watcher(
            self.ledger, self.tally, self.models, self.passes, attachment.crashed
        )
        self.judge = StepJudge(self.ledger)
        self.exchange = Exchange()
        self.judged: list[int] = []
        self._optimizers: dict[int, _Known] = {}
        self._replaced: list[_Known] = []  # the last dead one whose id a new one has got
        self._kinds: Counter[str] = Counter()
        self._stepping: list[_Known] = []
        self._watched_from = 1
        self._name = f"{time.time_ns()}-{os.getpid()}"
        self._stack = describe_stack() | {"torch": torch.__version__}
        self._scalers: list[Any] | None = None
        self._averages: bool | None = None
        self._out_of_step = False  # some rank did not send its samples

    @property
    def active(self) -> bool:
        return self.watcher.active

    def begin(self) -> None:
        self._watch()
        self.save()
        Finalize(None, self.finish, exitpriority=0)  # unlike atexit, this runs in a fork too

    def abandon(self) -> None:
        self.watcher.watch(False)
        self.save()

    def finish(self) -> None:
        if not self.attachment.errors:
            with self.attachment.guard():
                self._check_resume(None)
                if self.active and self.exchange.rank is None and self._stepped(self.ledger.step):
                    self._judge_step()  # it was waiting for an optimizer that never stepped
                self.watcher.watch(False, for_good=True)
                if not any(known.last_step for known in self._optimizers.values()):
                    rank = self.exchange.rank
                    self.ledger.warn(_NO_OPTIMIZER, "" if rank is None else f"rank {rank}")
        self.save()

    def meet(self, optimizer: Optimizer, *, fresh: bool = True) -> _Known:
        known = self._optimizers.get(id(optimizer))
        if known is None or known.reference() is not optimizer:
            self._release_dead()
            self._replaced = [known] if known else self._replaced
            updates = Updates(self.ledger, self.tally, fresh=fresh)
            known = self._optimizers[id(optimizer)] = _Known(weakref.ref(optimizer), "", updates)
        return known

    @contextmanager
    def backward(self, roots: Sequence[Any], seeds: Any, inputs: Sequence[Any]) -> Iterator[None]:
        outermost = not graph.in_backward()
        if self.active:
            self._connect()
            self._release_dead()
            self.passes.optimized = {id(p) for o in self._live() for p in parameters_of(o)}
            with self.passes.backward(roots, seeds, inputs):
                loss = self.passes.loss
                yield
            self.watcher.reworked = False
            if outermost and loss and loss.scale > 1:
                with self.attachment.guard():
                    loss.scaler = self._is_scalers(loss.scale)
        else:
            yield
        if outermost:
            with self.attachment.guard():
                if not self._optimizers:
                    self._end_step()
                self.watcher.place_mode()  # a step inside the pass could not move it

    @contextmanager
    def clipping(self, parameters: Sequence[Tensor], max_norm: float) -> Iterator[None]:
        if self.active:
            if not any(parameter.grad is not None for parameter in parameters):
                self.ledger.warn("clipping is given no gradient, as from a used-up generator")
            elif not self.passes.traces and self._stepped(self.ledger.step - 1):
                self.ledger.warn("gradients are clipped after the optimizer's step")
            with self.passes.clipping(parameters, max_norm):
                yield
        else:
            yield

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        known = self.meet(optimizer, fresh=False)
        if self._stepping and _running_steps() == 1:  # the last one raised
            self._stepping.clear()
            known.depth = 0
        if known in self._stepping:
            known.depth += 1
            return None
        if known.last_step == self.ledger.step and not self._stepping:
            self._end_step()  # some optimizer that was expected has not stepped
        elif not self._stepping and self.active:
            self._check_overlap(optimizer, known)
        self._stepping.append(known)
        known.begun = False
        known.counts = True
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin_update(optimizer, known)
        elif self.active or self.attachment.loads.pending:
            watched = self._watching(closure, optimizer, known)
            if "closure" in kwargs:
                return args, kwargs | {"closure": watched}
            return (args[0], watched, *args[2:]), kwargs
        return None

    def _stepped(self, step: int) -> list[_Known]:
        every = (*self._optimizers.values(), *self._replaced)
        return [known for known in every if known.last_step == step > 0]

    def _check_overlap(self, optimizer: Optimizer, known: _Known) -> None:
        """Another optimizer may have stepped some of these parameters, in this step or the last."""
        step = self.ledger.step
        for other in self._stepped(step) + self._stepped(step - 1):
            shared = [
                p for p in parameters_of(optimizer) if id(p) in other.stepped and p.grad is not None
            ]
            if other is known or not shared:
                continue
            if other.passes == self.passes.number and other.last_step == step:
                text = f"two optimizers apply the same gradient to these: {other.label} and another"
                self.ledger.warn(text, self.steps.name(shared[0]))
                continue
            if other.has_state and not (optimizer.state or known.last_step):
                text = "a new optimizer takes over these parameters, without the old one's state"
                self.ledger.warn(text, self.steps.name(shared[0]))
            if other.last_step == self.ledger.step:
                self._end_step()

    def _watching(self, closure: Callable[[], Any], optimizer: Optimizer, known: _Known) -> Any:
        """The gradients exist only once the closure has run."""

        def watched() -> Any:
            self.watcher.stepping = False
            loss = closure()
            with self.attachment.guard():
                if known.begun:
                    self.ledger.cannot_see("steps that run their closure again", known.label)
                    self.passes.forget()
                    known.updates.forget()
                else:
                    self._begin_update(optimizer, known)
            return loss

        return watched

    def _begin_update(self, optimizer: Optimizer, known: _Known) -> None:
        known.begun = True
        outermost = len(self._stepping) == 1
        # A step on zeros that no backward pass made only allocates the optimizer's state.
        is_dummy = not (self.passes.number or known.last_step) and _has_no_gradient(optimizer)
        known.counts = not (is_dummy or will_skip(optimizer))
        if not known.counts:
            return
        if not known.label:
            kind = type(optimizer).__name__
            self._kinds[kind] += 1
            known.label = kind + (str(self._kinds[kind]) if self._kinds[kind] > 1 else "")
        if self._check_resume(optimizer):
            known.updates.loaded()
        if not self.active:
            return
        self._connect()
        self.watcher.stepping = True
        self.models.scan_once()
        if outermost:
            self.steps.link(optimizer)
            if not self.judged and self.ledger.step == 1:
                history = self.attachment.history
                check_history(self.ledger, history, self.models, self.passes.traces.keys())
        known.updates.begin(optimizer, self._name_if_followed, self.steps.reached, own=outermost)
        if outermost:
            self.steps.step.reworked |= self.watcher.reworked
            whole = known.last_step + 1 >= self._watched_from
            self.steps.take(optimizer, known.label, whole=whole)

    def after_step(self, optimizer: Optimizer) -> None:
        known = self.meet(optimizer, fresh=False)
        if known.depth or known not in self._stepping:
            known.depth = max(known.depth - 1, 0)
            return
        del self._stepping[self._stepping.index(known) :]
        self.watcher.stepping = bool(self._stepping)
        if not known.counts:
            return
        if self.active:
            known.updates.end(optimizer)
            known.held = self.steps.after_step(optimizer)
            known.stepped = {id(parameter) for parameter in parameters_of(optimizer)}
            known.passes, known.has_state = self.passes.number, bool(optimizer.state)
            self.ledger.withdraw(_NOT_STEPPED, type(optimizer).__name__)
        known.last_step = step = self.ledger.step
        expected = (k for k in self._optimizers.values() if k.reference() is not None)
        if not self._stepping and not any(k.last_step == step - 1 for k in expected):
            self._end_step()

    def _end_step(self) -> None:
        step = self.ledger.step
        self.attachment.model_is_built()
        if self.active:
            self._judge_step()
        self.ledger.step += 1
        was_active = self.active
        self._watch()
        if was_active:
            self.save()
        if self.settings.stop and step == self.settings.last:
            self._wait_to_be_stopped()

    def _judge_step(self) -> None:
        self.judged.append(self.ledger.step)
        self.watcher.end_step()
        self._note_idle_optimizers()
        own = self.steps.end()
        if self.exchange.world > 1 and self._averages is None:
            self._averages = any(kind.__name__ in _AVERAGERS for kind in live_types())
        own.averages = bool(self._averages)
        own.all_to_all = self.watcher.ran("alltoall") or self.watcher.ran("all_to_all")
        self._note_weights()
        if not self.passes.follows_all:
            self.ledger.cannot_see(f"all but about {MAX_PARAMETERS} of the parameters")
        if not self._optimizers:
            self.passes.forget()
        elif self._out_of_step:
            pass
        elif (steps := self.exchange.gather(f"step{self.ledger.step}", own, STEP_WAIT)) is None:
            self._out_of_step = True
            why = f"not every rank ended the step within {STEP_WAIT:g} s"
            why = f"there are over {MAX_RANKS} ranks" if self.exchange.world > MAX_RANKS else why
            self.ledger.warn(f"gradients and replicas were not judged: {why}")
        elif steps:
            self.judge.judge(steps)
            self.tally.gradients = self.judge.gradients.descriptions

    def _note_idle_optimizers(self) -> None:
        for known in self._optimizers.values():
            optimizer = known.reference()
            if optimizer is None or known.last_step:
                continue
            if any(id(parameter) in self.passes.traces for parameter in parameters_of(optimizer)):
                self.ledger.warn(_NOT_STEPPED, type(optimizer).__name__)

    def _watch(self) -> None:
        step = self.ledger.step
        active = self.settings.judges(step)
        if active and not self.active:
            self._watched_from = step
        if self.active and not active:
            self.passes.forget()
            self.steps.forget()
            self.judge.forget()
        if not active:
            for known in self._optimizers.values():
                known.updates.forget()
        if active or self.active:
            self.models.new_step()
            self.watcher.watch(active)

    def _check_resume(self, optimizer: Optimizer | None) -> bool:
        loads = self.attachment.loads
        if not loads.pending:
            return False
        self._connect()
        for outcome in loads.settle(optimizer):
            if outcome.problem and not outcome.sure:
                self.ledger.warn(outcome.problem, outcome.subject)
                continue
            with self.ledger.case("resume", outcome.subject) as check:
                require(check, "it is restored", not outcome.problem, outcome.problem or "")
        if optimizer and not self.active:
            self.save()
        return True

    def _note_weights(self) -> None:
        """A weight that no layer was seen to round counts in its own dtype."""
        for slot, tensor in self.models.slots():
            if slot.place.model.prefix is not None and not torch.nn.parameter.is_lazy(tensor):
                gathered = slot.gathered()
                dtype = tensor.dtype if gathered is None else gathered.dtype
                own = ELEMENTS.get(dtype, str(dtype)), tensor.numel()
                self.tally.weights.setdefault(self.models.slot_name(slot), own)
                self.watcher.devices.add(tensor.device)

    def _is_scalers(self, scale: float) -> bool:
        if self._scalers is None:
            self._scalers = instances(torch.amp.GradScaler)
        return any(scaler.is_enabled() and scaler.get_scale() == scale for scaler in self._scalers)

    def _name_if_followed(self, tensor: Tensor) -> str | None:
        return self.steps.name(tensor) if self.passes.follows(tensor) else None

    def _connect(self) -> None:
        self.exchange.connect()
        self.ledger.rank = self.exchange.rank

    def _release_dead(self) -> None:
        """New tensors may get the ids of those that a deleted optimizer held."""
        for known in self._optimizers.values():
            if known.held and known.reference() is None:
                self.steps.release(known.held)
                known.held = set()

    def _live(self) -> list[Optimizer]:
        return [o for known in self._optimizers.values() if (o := known.reference()) is not None]

    def _wait_to_be_stopped(self) -> None:
        """The command ends the run once all of its processes have got here."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        folder = Path(self.settings.folder)
        (folder / f"{self._name}.waiting").touch()
        while folder.exists():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    def record(self) -> Record:
        devices = sorted(str(d) for d in self.watcher.devices if d.type != "meta")
        used = [name for name in devices if name != "cpu"] or devices
        return Record(
            pid=os.getpid(),
            rank=self.exchange.rank,
            world=self.exchange.world,
            stack=self._stack | ({"device": describe_device(used[0])} if used else {}),
            steps=self.judged,
            cases=self.ledger.cases(),
            failures=list(self.ledger.failures.values()),
            warnings={text: list(names) for text, names in self.ledger.warnings.items() if names},
            unseen={text: list(names) for text, names in self.ledger.unseen.items()},
            tally=self.tally,
            error=next(iter(self.attachment.errors), ""),
        )

    def save(self) -> None:
        with suppress(FileNotFoundError):  # the command has ended, and this process outlives it
            self.record().write(Path(self.settings.folder), self._name)


def _running_steps() -> int:
    frames = traceback.walk_stack(None)
    return sum(f.f_code.co_qualname.startswith("Optimizer.profile_hook_step") for f, _ in frames)


def _has_no_gradient(optimizer: Optimizer) -> bool:
    grads = (local(parameter.grad) for parameter in parameters_of(optimizer))
    return not any(grad is not None and grad.any() for grad in grads)
