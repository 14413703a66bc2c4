"""Samples what a run saves and loads, and what its next step starts from."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bitproof.audit.capture.models import instances, unwrapped_name
from bitproof.audit.capture.optimizers import parameters_of
from bitproof.audit.capture.sampling import has_memory, lines, sample
from bitproof.audit.events import (
    LoadedOptimizer,
    LoadedWeight,
    Resumed,
    Sample,
    Schedule,
    StateDict,
)

_SAMPLED = 32  # parameters whose values are kept
_DEPTH = 4  # of the containers in a file that are searched
_SAVED = 8  # state dicts that are remembered
# What shows, by its name alone, that a file has an optimizer's state.
_STATE_NAMES = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg"}


@dataclass
class _Weight:
    module: "weakref.ref[nn.Module]"
    key: str
    given: Sample
    before: Sample | None
    skipped_as: str | None


class Loads:
    def __init__(self) -> None:
        self.suspended = False  # while this is set, an optimizer's load resumes nothing
        self._saved: list[StateDict] = []
        self._empty: tuple[int, object] | None = None  # the last state dict, if it holds no state
        self._loaded: dict[int, tuple[weakref.ref[Optimizer], StateDict]] = {}
        self._weights: dict[tuple[int, str], _Weight] = {}
        self._in_files: set[str] = set()  # names of moments that a file has
        self._others: set[str] = set()
        self._rates: dict[int, tuple[Any, Any]] = {}  # by optimizer, that were loaded
        self._has_scale = False  # a loss scaler has loaded its state
        self._requested: set[str] = set()  # names that a distributed checkpoint was asked for

    @property
    def pending(self) -> bool:
        return bool(self._loaded or self._weights or self._in_files)

    def file_read(self, content: object, depth: int = 0) -> None:
        if depth > _DEPTH or not isinstance(content, dict | list | tuple):
            return
        if not isinstance(content, dict):
            for item in content[:_SAMPLED]:
                self.file_read(item, depth + 1)
        elif _is_state_dict(content):
            self._keep(_read(content, "in the file"))
            self._in_files |= {name for _, name in self._saved[-1].samples}
        else:
            count = content.get("last_epoch")
            self._others |= {"schedule"} if isinstance(count, int) and count > 0 else set()
            self._others |= {"scale"} if {"scale", "growth_factor"} <= content.keys() else set()
            for key, value in content.items():
                self._in_files |= {_last(key)} & _STATE_NAMES
                self.file_read(value, depth + 1)

    def shards_read(self, present: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
        self._in_files |= {_last(key) for key in present} & _STATE_NAMES
        self._requested |= {part for key in requested for part in key.split(".")}

    def optimizer_saved(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        self._empty = (id(optimizer), state) if not state.get("state", True) else None
        if _is_state_dict(state) and state["state"]:
            saved = replace(_read(state, "that was saved"), weights=_weights(optimizer))
            self._saved = [s for s in self._saved if s.weights is None or s.count != saved.count]
            self._keep(saved)

    def optimizer_loaded(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        # Megatron has a new optimizer load its own state dict, to apply new groups.
        is_own = self._empty and self._empty[0] == id(optimizer) and self._empty[1] is state
        is_own = is_own and not state["state"]
        if _is_state_dict(state) and not (self.suspended or (is_own and not self._in_files)):
            given = replace(_read(state, "that was loaded"), sizes=_sizes(optimizer))
            self._loaded[id(optimizer)] = weakref.ref(optimizer), given
            first: Mapping[str, Any] = next(iter(state["param_groups"]), {})
            self._rates[id(optimizer)] = _number(first.get("lr")), _number(first.get("initial_lr"))

    def scaler_loaded(self) -> None:
        self._has_scale = True

    def module_loading(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):  # torch will refuse it
            return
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
            if values := sample(value):
                weight = _Weight(weakref.ref(module), key, values, sample(parameter), skipped_as)
                self._weights[id(module), key] = weight

    def settle(self, step: int, stepping: Optimizer | None) -> Resumed:
        """Call this before a step, or with None when the run ends."""
        loaded = tuple(given for _, given in self._loaded.values())
        optimizers = []
        for key, (reference, given) in list(self._loaded.items()):
            optimizer = reference()
            if optimizer is not None and stepping in (None, optimizer):
                rates = self._rates.pop(key, (None, None))
                schedule = _schedule(optimizer, *rates) if stepping and given.samples else None
                optimizers.append(replace(_loaded_into(optimizer, given), schedule=schedule))
                del self._loaded[key]
        if stepping is not None and not (optimizers or stepping.state):
            optimizers.append(_loaded_into(stepping, None))
            # One that is to take over from this optimizer will never step.
            sizes = _sizes(stepping)
            self._loaded = {k: own for k, own in self._loaded.items() if own[1].sizes != sizes}
        resumed = Resumed(
            step,
            stepping is not None,
            tuple(self._settle_weights()),
            tuple(optimizers),
            tuple(self._saved),
            loaded,
            frozenset(self._in_files),
            frozenset(self._requested),
            frozenset(self._others),
            any(given.samples for given in loaded) and not self._has_scale and _has_scaler(),
        )
        self._loaded = {k: own for k, own in self._loaded.items() if own[0]() is not None}
        self._weights.clear()
        if not self._loaded:
            self._in_files.clear()
            self._requested.clear()
            self._others.clear()
            self._saved = [saved for saved in self._saved if saved.weights is not None]
        return resumed

    def _keep(self, saved: StateDict) -> None:
        self._saved = [*self._saved, saved][-_SAVED:]

    def _settle_weights(self) -> Iterator[LoadedWeight]:
        for weight in self._weights.values():
            module = weight.module()
            try:
                now = sample(module.get_parameter(weight.key)) if module is not None else None
            except AttributeError:  # the model was rebuilt
                continue
            if now and now.values.shape == weight.given.values.shape:
                name = unwrapped_name(weight.key)
                yield LoadedWeight(name, weight.given, weight.before, now, weight.skipped_as)


def _loaded_into(optimizer: Optimizer, given: StateDict | None) -> LoadedOptimizer:
    states = list(map(optimizer.state.get, parameters_of(optimizer)))
    now = StateDict(len(states), _sample_state(states), "", _weights(optimizer), _sizes(optimizer))
    parameters = list(parameters_of(optimizer))
    sampled = zip(map(int, lines(len(parameters), _SAMPLED)), now.weights or (), strict=True)
    matrices = {i: own for i, own in sampled if own and parameters[i].ndim > 1}
    return LoadedOptimizer(type(optimizer).__name__, given, now, matrices=matrices)


def _number(value: Any) -> float | None:
    is_tensor = isinstance(value, Tensor) and has_memory(value) and value.numel() == 1
    return float(value) if is_tensor or isinstance(value, int | float) else None


def _schedule(optimizer: Optimizer, loaded: float | None, initial: float | None) -> Schedule | None:
    own = [s for s in instances(LRScheduler) if vars(s).get("optimizer") is optimizer]
    now = _number(optimizer.param_groups[0].get("lr"))
    if not own or loaded is None or initial is None or now is None:
        return None
    rates = [_number(next(iter(_rates_of(scheduler)), None)) for scheduler in own]
    count = max(getattr(scheduler, "last_epoch", 0) for scheduler in own)
    return Schedule(loaded, initial, now, tuple(rate for rate in rates if rate is not None), count)


def _rates_of(scheduler: LRScheduler) -> list[Any]:
    try:
        return list(scheduler.get_last_lr())
    except AttributeError:  # one that has not stepped yet
        return []


def _has_scaler() -> bool:
    return any(scaler.is_enabled() for scaler in instances(torch.amp.GradScaler))


def _last(key: object) -> str:
    return str(key).replace("/", ".").rpartition(".")[2]


def _is_state_dict(content: Mapping[Any, Any]) -> bool:
    groups = content.get("param_groups")
    has_groups = isinstance(groups, list) and all(
        isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups
    )
    return has_groups and isinstance(content.get("state"), Mapping)


def _read(state: Mapping[str, Any], source: str) -> StateDict:
    keys = [key for group in state["param_groups"] for key in group["params"]]
    samples = _sample_state(list(map(state["state"].get, keys)))
    indexed = all(isinstance(key, int) and key == i for i, key in enumerate(keys))
    return StateDict(len(keys), samples, source, indexed=indexed)


def _sample_state(states: list[Any]) -> dict[tuple[int, str], Sample | None]:
    samples = {}
    for index in map(int, lines(len(states), _SAMPLED)):
        for name, value in states[index].items() if isinstance(states[index], Mapping) else ():
            is_number = isinstance(value, int | float)
            samples[index, name] = sample(torch.tensor(float(value)) if is_number else value)
    return samples


def _sizes(optimizer: Optimizer) -> tuple[int, ...]:
    return tuple(parameter.numel() for parameter in parameters_of(optimizer))


def _weights(optimizer: Optimizer) -> tuple[Sample | None, ...]:
    parameters = list(parameters_of(optimizer))
    return tuple(sample(parameters[i]) for i in lines(len(parameters), _SAMPLED))
