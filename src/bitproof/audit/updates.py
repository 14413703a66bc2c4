"""Samples an optimizer before and after its step, and hands both to the judge."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.operators import numpy_dtype
from bitproof.audit.record import Tally
from bitproof.audit.sampling import Array, local, same, sample_local
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.ledger import Ledger, require
from bitproof.judge.updates import Update, check_any_rule, check_rule, forgets, mistake_in
from bitproof.oracle import BF16
from bitproof.oracle.optimizers import SGD, WEIGHT, Adam

_STOCK = {inspect.unwrap(kind.step) for kind in (torch.optim.SGD, torch.optim.Adam)}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_LOST = 0.5  # a 16-bit parameter that loses more than this share of its updates gets a warning
_NO_GRADIENT = "these are trainable, and got no gradient in any step that was judged"
_FUSED_SGD = (
    "on a CPU, torch's fused SGD leaves most elements of a 16-bit weight as they were. "
    "Use fused=False"
)


@dataclass
class _Snapshot:
    values: dict[str, Array]  # the weight and the moments
    dtypes: dict[str, np.dtype]
    count: float | None  # of steps
    has_state: bool


@dataclass
class _Begun:
    parameter: Tensor
    name: str
    group: dict[str, Any]
    before: _Snapshot
    gradient: Array | None
    stale: bool  # no backward pass has reached it since the step before


@dataclass
class _Last:
    update: Update
    count: float | None


def gradient_scale(optimizer: Optimizer) -> float:
    """Under GradScaler, a fused kernel takes the loss scale out by itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)


def will_skip(optimizer: Optimizer) -> bool:
    """Likewise, it leaves everything as it is if a gradient overflowed."""
    return bool(getattr(optimizer, "found_inf", False))


class Updates:
    """The steps of one optimizer."""

    def __init__(self, ledger: Ledger, tally: Tally, *, fresh: bool) -> None:
        self.ledger = ledger
        self.tally = tally
        self.fresh = fresh  # it was made under watch, and has taken no real step
        self._begun: list[_Begun] = []
        self._last: dict[int, _Last] = {}
        self._idle_steps = 0
        self._fed: set[str] = set()  # the parameters that have had a gradient

    def forget(self) -> None:
        self._last.clear()
        self.fresh = False

    def loaded(self) -> None:
        self._last.clear()

    def begin(
        self,
        optimizer: Optimizer,
        name_of: Callable[[Tensor], str | None],
        reached: Callable[[Tensor], bool],
        *,
        own: bool,
    ) -> None:
        """`name_of` gives None for a parameter that is not followed.

        Without `own`, another optimizer has taken the gradients, and this one steps for it.
        """
        scale = gradient_scale(optimizer)
        self._begun = []
        for group in optimizer.param_groups:
            settings = dict(group)
            for parameter in group["params"]:
                if (name := name_of(parameter)) is None:
                    continue
                before = _snapshot(optimizer, parameter)
                gradient = _like(parameter, parameter.grad)
                if before is None or (gradient is None and parameter.grad is not None):
                    self.ledger.cannot_see("updates of sparse or quantized tensors", name)
                elif before.values[WEIGHT].size:
                    gradient = None if gradient is None else gradient / scale
                    stale = own and not reached(parameter)
                    self._begun.append(_Begun(parameter, name, settings, before, gradient, stale))

    def end(self, optimizer: Optimizer) -> None:
        self._check_first_step(optimizer)
        moved = pushed = False
        passed_over = []
        for begun in self._begun:
            if (after := _snapshot(optimizer, begun.parameter)) is None:
                continue
            gradient = np.zeros(after.values[WEIGHT].shape)
            gradient = gradient if begun.gradient is None else begun.gradient
            update = Update(begun.before.values, after.values, gradient, after.dtypes)
            with self.ledger.case("update", begun.name) as check:
                self._check_since_last_step(check, begun)
                self._check_step(check, optimizer, begun, update, after.count)
            self._last[id(begun.parameter)] = _Last(update, after.count)
            self._note_gradient(begun)
            would_show = begun.parameter.itemsize >= 4 and begun.group.get("lr", 0) > 0
            if gradient.any() and would_show and not (update.change.any() or after.has_state):
                passed_over.append(begun)
            moved |= bool(update.change.any())
            pushed |= bool(gradient.any()) and bool(begun.group.get("lr", 1))
        for begun in passed_over:
            # Its neighbours in the group have state, so this one was never visited.
            if any(optimizer.state.get(other) for other in begun.group["params"]):
                with self.ledger.case("update", begun.name) as check:
                    problem = "it has a gradient, and the optimizer passes it over"
                    require(check, "it is stepped", False, problem)
        self._idle_steps = self._idle_steps + 1 if pushed and not moved else 0
        if self._idle_steps >= 2:
            self.ledger.warn("an optimizer's steps change no weight", type(optimizer).__name__)
        self._begun = []
        self.fresh = False

    def _note_gradient(self, begun: _Begun) -> None:
        if begun.gradient is not None:
            self._fed.add(begun.name)
            self.ledger.withdraw(_NO_GRADIENT, begun.name)
        elif begun.parameter.requires_grad and begun.name not in self._fed:
            self.ledger.warn(_NO_GRADIENT, begun.name)

    def _check_first_step(self, optimizer: Optimizer) -> None:
        """Adam's moments are zero before its first step, and only then."""
        adam = [begun for begun in self._begun if "exp_avg_sq" in begun.before.values]
        if not (self.fresh and adam):
            return
        empty = not any(begun.before.values["exp_avg_sq"].any() for begun in adam)
        count = max(begun.before.count or 0 for begun in adam)
        problem = (
            f"its step count is {count:g} before its first real step, while its moments are zero, "
            "so its bias correction is wrong. Was a dummy step counted, or only the count loaded?"
        )
        # A sample may miss the few rows of an embedding that have moments.
        if any(begun.gradient is not None and begun.gradient.any() for begun in adam):
            with self.ledger.case("update", type(optimizer).__name__) as check:
                require(check, "the first step counts as the first", not (empty and count), problem)

    def _check_since_last_step(self, check: Check, begun: _Begun) -> None:
        if (last := self._last.get(id(begun.parameter))) is None:
            return
        before, was = begun.before, last.update
        now, left = before.values[WEIGHT], was.after[WEIGHT]
        if same(now, left) or not np.isfinite(left).all():
            check.measure("the last update is kept", 0, 0)
        elif any(same(now, left.astype(dtype).astype(float)) for dtype in (BF16, np.float16)):
            text = "updates are rounded away: these are cut to 16 bits between steps"
            self.ledger.warn(text, begun.name)
        else:
            problem = "the last update was undone: the weight is back to what it was before it"
            require(check, "the last update is kept", not same(now, was.before[WEIGHT]), problem)
            text = "the script changes these weights between the optimizer's steps"
            self.ledger.warn(text, begun.name)
        moments = [name for name in _MOMENTS if name in was.after and was.after[name].any()]
        if not all(same(before.values.get(name), was.after[name]) for name in moments):
            self.ledger.warn("the optimizer's state changes between its steps", begun.name)
        elif moments and before.count is not None and last.count is not None:
            problem = f"its step count went from {last.count:g} to {before.count:g} between steps"
            require(check, "the step count is kept", before.count == last.count, problem)

    def _check_step(
        self, check: Check, optimizer: Optimizer, begun: _Begun, update: Update, count: float | None
    ) -> None:
        last = self._last.get(id(begun.parameter))
        old_gradient = last is not None and same(update.gradient, last.update.gradient)
        if begun.stale and not begun.parameter.requires_grad:
            if old_gradient or not update.gradient.any():
                problem = "it is frozen, and the optimizer changed it"
                require(check, "a frozen weight stays", not update.change.any(), problem)
        elif begun.stale and old_gradient and update.gradient.any():
            raise Mismatch("the gradient of the step before is applied again")
        if begun.gradient is None:
            return
        maximize = bool(begun.group.get("maximize"))
        check_any_rule(check, update, first=not begun.before.has_state, maximize=maximize)
        exact = self._replay(check, optimizer, begun, update, count)
        if exact is None and count is not None and begun.before.count is not None:
            steps = count - begun.before.count
            require(check, "the step counts once", steps <= 1, f"it counts {steps:g} steps for one")
        if exact is not None or update.dtypes[WEIGHT].itemsize < 4:  # or it may mask some
            self._count_lost(begun, update, update.gradient if exact is None else exact)

    def _replay(
        self, check: Check, optimizer: Optimizer, begun: _Begun, update: Update, count: float | None
    ) -> Array | None:
        """The exact change of the weight, if the optimizer follows a rule that the oracle has."""
        kind = type(optimizer).__name__
        rule = _rule(optimizer, begun, update)
        if rule is None:
            self.ledger.cannot_see("the rules of these optimizers, beyond what holds for all", kind)
            return None
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        stock = inspect.unwrap(type(optimizer).step) in _STOCK and not hooked
        inherits = isinstance(optimizer, torch.optim.SGD | torch.optim.Adam)
        if isinstance(rule, Adam) and not inherits:  # its name need not say how it decays
            other = replace(rule, decoupled=not rule.decoupled)
            rule = other if _follows(update, other) else rule
        try:
            exact = check_rule(check if stock else Check(), update, rule)
        except Mismatch as mismatch:
            mistake = _FUSED_SGD if _is_fused_sgd_on_cpu(begun, rule) else mistake_in(update, rule)
            named = f"the update is not {type(rule).__name__}'s" + (
                f": {mistake}" if mistake else ""
            )
            if stock or (inherits and mistake and not hooked) or forgets(update):
                raise Mismatch(f"{named}. {mismatch}") from None
            self.ledger.warn(f"{named}. If that is meant, its rule was not judged", kind)
            return None
        if not stock:
            check_rule(check, update, rule)
        if isinstance(rule, Adam) and count is not None:
            problem = f"its step count went from {rule.count - 1:g} to {count:g}"
            require(check, "the step counts once", count == rule.count, problem)
        return exact

    def _count_lost(self, begun: _Begun, update: Update, intended: Array) -> None:
        meant = (intended != 0) & (update.gradient != 0)
        if not (meant.any() and begun.group.get("lr", 1)):
            return
        share = float(np.mean(update.change[meant] == 0))
        size = begun.parameter.numel()
        self.tally.updates += size
        self.tally.lost_updates += share * size
        dtype = update.dtypes[WEIGHT]
        if dtype.itemsize < 4 and share > _LOST:
            text = (
                f"most updates are rounded away, since the optimizer steps {dtype.name} weights "
                "and not float32 master weights"
            )
            self.ledger.warn(text, begun.name)


def _follows(update: Update, rule: Adam) -> bool:
    try:
        check_rule(Check(), update, rule)
    except Mismatch:
        return False
    return True


def _is_fused_sgd_on_cpu(begun: _Begun, rule: SGD | Adam) -> bool:
    weight = begun.parameter
    fused = isinstance(rule, SGD) and bool(begun.group.get("fused"))
    return fused and weight.is_cpu and weight.itemsize == 2


def _rule(optimizer: Optimizer, begun: _Begun, update: Update) -> SGD | Adam | None:
    """Another class gets a rule if its name, its settings and its state all suggest one."""
    group = begun.group
    names = "".join(kind.__name__ for kind in type(optimizer).__mro__[:-2])
    common = {"lr": float(group.get("lr") or 0), "maximize": bool(group.get("maximize"))}
    decay = float(group.get("weight_decay") or 0)
    if isinstance(optimizer, torch.optim.SGD):
        momentum, dampening = (float(group[name]) for name in ("momentum", "dampening"))
        return SGD(
            **common,  # type: ignore[arg-type]
            momentum=momentum,
            dampening=dampening,
            weight_decay=decay,
            nesterov=group["nesterov"],
        )
    is_adam = isinstance(optimizer, torch.optim.Adam) or names.endswith(("Adam", "AdamW"))
    is_adam &= not names.endswith(("NAdam", "RAdam"))
    if not (is_adam and {"exp_avg", "exp_avg_sq"} <= update.after.keys()):
        return None
    if "eps" not in group or len(group.get("betas", ())) != 2:
        return None
    return Adam(
        **common,  # type: ignore[arg-type]
        betas=(float(group["betas"][0]), float(group["betas"][1])),
        eps=float(group["eps"]),
        count=(begun.before.count or 0) + 1,
        weight_decay=decay,
        decoupled=bool(group.get("decoupled_weight_decay", "AdamW" in names)),
        amsgrad=bool(group.get("amsgrad")),
    )


def _snapshot(optimizer: Optimizer, parameter: Tensor) -> _Snapshot | None:
    if (weight := sample_local(parameter)) is None:
        return None
    state = optimizer.state.get(parameter)
    state = state if isinstance(state, dict) else {}
    values = {WEIGHT: weight}
    dtypes = {WEIGHT: numpy_dtype(parameter.dtype)}
    for name in _MOMENTS:
        if (moment := _like(parameter, state.get(name))) is not None:
            values[name] = moment
            dtypes[name] = numpy_dtype(state[name].dtype)
    count = state.get("step")
    if isinstance(count, Tensor):
        count = count.item() if count.numel() == 1 else None
    return _Snapshot(values, dtypes, count if isinstance(count, int | float) else None, bool(state))


def _like(parameter: Tensor, tensor: object) -> Array | None:
    """The sample of a tensor whose part on this rank has the shape of the parameter's."""
    own, other = local(parameter), local(tensor)
    alike = own is not None and other is not None and own.shape == other.shape
    return sample_local(other) if alike else None
