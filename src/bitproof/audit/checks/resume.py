"""`resume/NAME`: the next step starts from the weights and the state that were loaded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bitproof.audit.checks.ledger import Fault, Ledger
from bitproof.audit.events import (
    Array,
    LoadedOptimizer,
    LoadedWeight,
    Resumed,
    Sample,
    Schedule,
    StateDict,
    same,
)
from bitproof.judge.claims import require

_BF16 = 2.0**-7  # loading may round a state to the dtype of its parameter
_EMPTY_TEMPLATE = "Was the template for loading built before the optimizer had any state?"
Weights = Sequence[Sample | None] | None


def check_resume(ledger: Ledger, event: Resumed) -> None:
    def conclude(subject: str, problem: str | None) -> None:
        fault = Fault(problem or "", rank=ledger.rank, step=event.step)
        with ledger.case("resume", subject) as check:
            require(check, "it is restored", not problem, fault)

    resumes = event.stepping and any(given.samples for given in event.loaded)
    for weight in event.weights:
        problem = _weight_problem(weight, resumes=resumes)
        if problem or same(weight.now.dense(), weight.given.dense(), _BF16):
            conclude(weight.name, problem)
    for optimizer in event.optimizers:
        if optimizer.given is None:
            problem = _fresh_problem(event, optimizer)
        else:
            problem = _state_problem(event, optimizer, optimizer.given)
        if problem or (optimizer.given and optimizer.given.samples):
            conclude(optimizer.name, problem)
        elif optimizer.given:
            ledger.warn("empty-state", optimizer.name)
        elif event.moments_in_files and not event.loaded:
            ledger.warn("state-not-loaded", optimizer.name)
        if schedule := optimizer.schedule:
            problem = _schedule_problem(event, schedule)
            if problem or schedule.count > 0:
                conclude(f"{optimizer.name}-schedule", problem)
            elif not math.isclose(schedule.now, schedule.loaded):
                ledger.warn("schedule-restarts", optimizer.name)
    if event.stepping and event.has_fresh_scale and "scale" in event.others_in_files:
        conclude("scale", "the checkpoint has the state of a loss scaler, and it was not restored")
    elif event.stepping and event.has_fresh_scale:
        ledger.warn("scale-restarts")


def _schedule_problem(event: Resumed, own: Schedule) -> str | None:
    def is_scheduled(rate: float) -> bool:
        return any(math.isclose(rate, scheduled, rel_tol=1e-6) for scheduled in own.scheduled)

    is_loaded = math.isclose(own.now, own.loaded, rel_tol=1e-6)
    if own.count > 0:
        is_first = math.isclose(own.now, own.initial) or own.now < own.loaded / 100
        if is_scheduled(own.loaded) and is_first and not is_loaded:
            return (
                f"its rate of {own.loaded:g} was restored, and is now {own.now:g}. Was the "
                "scheduler built after the optimizer had loaded its state?"
            )
        return None
    has_moved = not (math.isclose(own.loaded, own.initial) and is_scheduled(own.loaded))
    if own.scheduled and has_moved and (is_loaded or "schedule" in event.others_in_files):
        return (
            f"its state was restored with a rate of {own.loaded:g}, and its scheduler is at "
            "step 0, so the schedule starts anew. Save and load the scheduler's state dict too"
        )
    return None


def _weight_problem(weight: LoadedWeight, *, resumes: bool) -> str | None:
    now, given, before = weight.now.dense(), weight.given.dense(), _dense(weight.before)
    if np.isnan(now - given).all() or same(now, given, _BF16):
        return None
    if weight.skipped_as and same(now, before, _BF16):
        cause = f"the file calls it {weight.skipped_as}, so a lenient load passed it over"
        return f"it was not restored: {cause}"
    is_far = np.nansum(np.square(now - given)) > np.nansum(np.square(given)) / 4
    if resumes and (same(now, before, _BF16) or is_far):
        return "it was restored, and overwritten before the first step"
    return None


def _state_problem(event: Resumed, optimizer: LoadedOptimizer, given: StateDict) -> str | None:
    weights = optimizer.now.weights
    # A state dict with names in place of indices may be loaded in any order.
    unchanged = (s for s in event.saved if given.indexed and not _difference(s, given.samples))
    if given.samples and any(_reordered(saved.weights, weights) for saved in unchanged):
        problem = "its parameters are in another order than when it was saved"
        return f"{problem}, so each got the state of another"
    differences = [
        _difference(saved, given.samples, only_losses=True)
        for saved in event.saved
        if saved.count == given.count and (saved.weights is None or _alike(saved.weights, weights))
    ]
    if differences and all(differences):
        return differences[-1]
    if not given.samples:
        return _lost_in_file(event)
    for index, weight in optimizer.matrices.items() if event.stepping else ():
        moment = given.samples.get((index, "exp_avg"))
        if (
            moment
            and moment.values[moment.held].all()
            and not weight.values.any()
            and weight.held.any()
        ):
            return (
                f"its state was restored, and the weights were not: parameter {index} has moments, "
                "and is all zeros, as a new adapter is"
            )
    # Once the run has ended, its optimizer may have been emptied to free memory.
    return _difference(given, optimizer.now.samples) if event.stepping else None


def _fresh_problem(event: Resumed, optimizer: LoadedOptimizer) -> str | None:
    if any(given.samples and given.sizes == optimizer.now.sizes for given in event.loaded):
        return "its state was loaded into another optimizer, and this one has none"
    return _lost_in_file(event) if "param_groups" in event.requested else None


def _lost_in_file(event: Resumed) -> str | None:
    lost = " and ".join(sorted(event.moments_in_files - event.requested))
    return (
        f"the checkpoint has {lost}, and none of it was restored. {_EMPTY_TEMPLATE}"
        if lost
        else None
    )


def _difference(
    saved: StateDict, now: Mapping[tuple[int, str], Sample | None], *, only_losses: bool = False
) -> str | None:
    """With `only_losses`, values may differ unless they were reset, since scripts reshard them."""
    if missing := ", ".join(
        sorted({name for _, name in saved.samples} - {name for _, name in now})
    ):
        return f"the state {saved.source} was not restored ({missing}). {_EMPTY_TEMPLATE}"
    for (index, name), sample in saved.samples.items():
        values, found = _dense(sample), _dense(now.get((index, name)))
        if values is None or (only_losses and found is None):
            continue
        if (index, name) not in now:
            return f"{name} of parameter {index} {saved.source} is gone"
        if found is None or found.shape != values.shape or np.isnan(found - values).all():
            continue
        if np.nan_to_num(values).any() and not np.nan_to_num(found).any():
            return f"{name} of parameter {index} is zero, unlike the one {saved.source}"
        if not (only_losses or same(found, values, _BF16)):
            return f"{name} of parameter {index} differs from the one {saved.source}"
    return None


def _dense(sample: Sample | None) -> Array | None:
    return None if sample is None else sample.dense()


def _equal(a: Sample | None, b: Sample | None) -> bool:
    """A rank that holds nothing of either sees no difference."""
    return same(_dense(a), _dense(b)) or not any(s and s.held.any() for s in (a, b))


def _alike(then: Weights, now: Weights) -> bool:
    return all(map(_equal, then or (), now or ()))


def _reordered(then: Weights, now: Weights) -> bool:
    if then is None or now is None or len(then) != len(now) or _alike(then, now):
        return False
    return all(any(_equal(old, new) for old in then) for new in now)
