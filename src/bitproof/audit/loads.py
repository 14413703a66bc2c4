"""Notes what a run saves and loads, and compares that with what its next step starts from."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitproof.audit.models import unwrapped_name
from bitproof.audit.sampling import Array, lines, same, sample

_SAMPLED = 32  # parameters whose values are kept
_DEPTH = 4  # of the containers in a file that are searched
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
_BF16 = 2.0**-7  # loading may round a state to the dtype of its parameter
Samples = dict[tuple[int, str], Array | None]  # by the parameter's index and the state's name


@dataclass(frozen=True)
class Outcome:
    subject: str
    problem: str | None = None
    sure: bool = True  # otherwise it is a warning


@dataclass
class _State:
    """An optimizer's state dict."""

    count: int  # of parameters
    samples: Samples
    source: str = ""
    weights: list[Array | None] | None = None  # at the time, if this process made it
    sizes: list[int] = field(default_factory=list)
    indexed: bool = False  # its parameters are numbered in order


@dataclass
class _Weight:
    module: "weakref.ref[nn.Module]"
    key: str
    given: Array
    before: Array | None
    skipped_as: str | None  # its name in the file, if a lenient load passed it over


class Loads:
    def __init__(self) -> None:
        self._saved: list[_State] = []
        self._loaded: dict[int, tuple[weakref.ref[Optimizer], _State]] = {}
        self._weights: dict[tuple[int, str], _Weight] = {}
        self._in_files: set[str] = set()  # names of moments that a file has
        self._requested: set[str] = set()  # names that a distributed checkpoint was asked for

    @property
    def pending(self) -> bool:
        return bool(self._loaded or self._weights or self._in_files)

    def file_read(self, content: object, depth: int = 0) -> None:
        if depth > _DEPTH or not isinstance(content, Mapping | list | tuple):
            return
        if not isinstance(content, Mapping):
            for item in content[:_SAMPLED]:
                self.file_read(item, depth + 1)
        elif _is_state_dict(content):
            self._keep(_read(content, "in the file"))
            self._in_files |= {name for _, name in self._saved[-1].samples}
        else:
            for key, value in content.items():
                self._in_files |= {_last(key)} & set(_MOMENTS)
                self.file_read(value, depth + 1)

    def shards_read(self, present: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
        self._in_files |= {_last(key) for key in present} & set(_MOMENTS)
        self._requested |= {part for key in requested for part in key.split(".")}

    def optimizer_saved(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if state.get("state") and _is_state_dict(state):
            saved = _read(state, "that was saved")
            saved.weights = _weights(optimizer)
            self._saved = [s for s in self._saved if s.weights is None or s.count != saved.count]
            self._keep(saved)

    def optimizer_loaded(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if _is_state_dict(state):
            given = _read(state, "that was loaded")
            given.sizes = [p.numel() for p in _parameters(optimizer)]
            self._loaded[id(optimizer)] = weakref.ref(optimizer), given

    def module_loading(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        own = {unwrapped_name(key): (key, p) for key, p in module.named_parameters()}
        given = [(key, value) for key, value in state.items() if isinstance(value, Tensor)]
        matched = [(key, value) for key, value in given if unwrapped_name(str(key)) in own]
        loaded = {key for key, _ in given} & {key for key, _ in own.values()}
        for theirs, value in (matched[i] for i in lines(len(matched), _SAMPLED)):
            key, parameter = own[unwrapped_name(theirs)]
            if nn.parameter.is_lazy(parameter) or parameter.shape != value.shape:
                continue
            # A module may rename keys by itself, so a name that differs is only a suspect.
            skipped_as = None if key in loaded else theirs
            if (values := sample(value)) is not None:
                weight = _Weight(weakref.ref(module), key, values, sample(parameter), skipped_as)
                self._weights[id(module), key] = weight

    def settle(self, stepping: Optimizer | None) -> Iterator[Outcome]:
        """Call this before a step, or with None when the run ends."""
        resumed = any(given.samples for _, given in self._loaded.values())
        yield from self._settle_weights(resumed=resumed and stepping is not None)
        own = self._loaded.pop(id(stepping), None)
        if own and own[0]() is stepping and stepping:
            yield self._settle_optimizer(stepping, own[1], stepping=True)
        elif stepping is None:
            for reference, given in self._loaded.values():
                if (optimizer := reference()) is not None:
                    yield self._settle_optimizer(optimizer, given, stepping=False)
            self._loaded.clear()
        elif not stepping.state:
            yield from self._settle_fresh(stepping)
        if not self._loaded:
            self._in_files.clear()
            self._requested.clear()
            self._saved = [saved for saved in self._saved if saved.weights is not None]

    def _keep(self, saved: _State) -> None:
        self._saved = [*self._saved[-7:], saved]

    def _settle_weights(self, *, resumed: bool) -> Iterator[Outcome]:
        for weight in self._weights.values():
            module = weight.module()
            try:
                now = sample(module.get_parameter(weight.key)) if module is not None else None
            except AttributeError:  # the model was rebuilt
                continue
            if now is None or now.shape != weight.given.shape or np.isnan(now).all():
                continue
            name = unwrapped_name(weight.key)
            if same(now, weight.given, _BF16):
                yield Outcome(name)
            elif weight.skipped_as and same(now, weight.before, _BF16):
                problem = f"the file calls it {weight.skipped_as}, so a lenient load passed it over"
                yield Outcome(name, f"it was not restored: {problem}")
            elif resumed and (same(now, weight.before, _BF16) or _far(now, weight.given)):
                yield Outcome(name, "it was restored, and overwritten before the first step")
        self._weights.clear()

    def _settle_optimizer(self, optimizer: Optimizer, given: _State, *, stepping: bool) -> Outcome:
        name = type(optimizer).__name__
        now = _sample_state(list(map(optimizer.state.get, _parameters(optimizer))))
        weights = _weights(optimizer)
        sources = [
            saved
            for saved in self._saved
            if saved.count == given.count
            and (saved.weights is None or all(map(same, saved.weights, weights)))
        ]
        # A state dict with names in place of indices may be loaded in any order.
        unchanged = (s for s in self._saved if given.indexed and not _difference(s, given.samples))
        if given.samples and any(_reordered(saved.weights, weights) for saved in unchanged):
            problem = "its parameters are in another order than when it was saved"
            return Outcome(name, f"{problem}, so each got the state of another")
        differences = [_difference(saved, given.samples, only_losses=True) for saved in sources]
        if differences and all(differences):
            return Outcome(name, differences[-1])
        if not given.samples:
            if lost := sorted(self._in_files - self._requested):
                problem = f"the checkpoint has {' and '.join(lost)}, and none of it was restored"
                return Outcome(name, f"{problem}. {_EMPTY_TEMPLATE}")
            return Outcome(name, "an optimizer loaded a state dict that holds no state", sure=False)
        # Once the run has ended, its optimizer may have been emptied to free memory.
        return Outcome(name, _difference(given, now) if stepping else None)

    def _settle_fresh(self, optimizer: Optimizer) -> Iterator[Outcome]:
        name = type(optimizer).__name__
        sizes = [p.numel() for p in _parameters(optimizer)]
        lost = sorted(self._in_files - self._requested)
        if any(given.samples and given.sizes == sizes for _, given in self._loaded.values()):
            self._loaded.clear()
            yield Outcome(
                name, "its state was loaded into another optimizer, and this one has none"
            )
        elif lost and "param_groups" in self._requested:
            problem = f"the checkpoint has {' and '.join(lost)}, and none of it was restored"
            yield Outcome(name, f"{problem}. {_EMPTY_TEMPLATE}")
        elif self._in_files and not self._loaded:
            problem = "a checkpoint with an optimizer's state was read, and the optimizer has none"
            yield Outcome(name, problem, sure=False)


_EMPTY_TEMPLATE = "Was the template for loading built before the optimizer had any state?"


def _difference(saved: _State, now: Samples, *, only_losses: bool = False) -> str | None:
    """With `only_losses`, values may differ unless they were reset, since scripts reshard them."""
    if missing := sorted({name for _, name in saved.samples} - {name for _, name in now}):
        return (
            f"the state {saved.source} was not restored ({', '.join(missing)}). {_EMPTY_TEMPLATE}"
        )
    for (index, name), values in saved.samples.items():
        found = now.get((index, name))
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


def _reordered(then: list[Array | None] | None, now: list[Array | None]) -> bool:
    if then is None or len(then) != len(now) or all(map(same, then, now)):
        return False
    return all(any(same(old, new) for old in then) for new in now)


def _far(now: Array, given: Array) -> bool:
    return bool(np.nansum(np.square(now - given)) > np.nansum(np.square(given)) / 4)


def _last(key: object) -> str:
    return str(key).replace("/", ".").rpartition(".")[2]


def _is_state_dict(content: Mapping[Any, Any]) -> bool:
    groups = content.get("param_groups")
    has_groups = isinstance(groups, list) and all("params" in group for group in groups)
    return has_groups and isinstance(content.get("state"), Mapping)


def _read(state: Mapping[str, Any], source: str) -> _State:
    keys = [key for group in state["param_groups"] for key in group["params"]]
    samples = _sample_state(list(map(state["state"].get, keys)))
    return _State(len(keys), samples, source, indexed=keys == list(range(len(keys))))


def _sample_state(states: list[Any]) -> Samples:
    samples: Samples = {}
    for index in map(int, lines(len(states), _SAMPLED)):
        for name, value in states[index].items() if isinstance(states[index], Mapping) else ():
            is_number = isinstance(value, int | float)
            samples[index, name] = sample(torch.tensor(float(value)) if is_number else value)
    return samples


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _weights(optimizer: Optimizer) -> list[Array | None]:
    parameters = _parameters(optimizer)
    held = (sample(parameters[i]) for i in lines(len(parameters), _SAMPLED))
    return [w if w is not None and np.isfinite(w).any() else np.zeros(1) for w in held]
