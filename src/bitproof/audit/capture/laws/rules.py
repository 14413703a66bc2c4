"""Samples the step of an optimizer whose rule is not elementwise, or is not known at all.

For the first kind, one small matrix is read whole. One of the second kind is copied with a few
small weights, if its code is pure, and the copies take steps that should agree.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bitproof.audit.capture import host, sampling, states
from bitproof.audit.capture.laws import modes, purity
from bitproof.audit.events import Array, Event, Updates
from bitproof.audit.events.laws import Twins, WholeUpdate
from bitproof.oracle.optimizers import WEIGHT

_WHOLE = 2**21  # elements of a matrix that is read whole
_SMALL = 2**16  # and of a weight that twins step
_WEIGHTS = 4  # that twins step
_ITERATIONS = "ns_steps", "ns_coefficients", "backend_steps"
Group = dict[str, Any]


def watch(
    optimizer: Optimizer, facts: Updates, names: Mapping[int, str], step: int
) -> Callable[[bool], Iterator[Event]] | None:
    """Returns what gives the events after the step, given whether that has stepped another."""
    if facts.base not in (None, "Muon", "Adafactor"):
        return None
    pairs = [
        (group, p) for group in optimizer.param_groups for p in group["params"] if _is_plain(p)
    ]
    matrices = [
        (group, p)
        for group, p in pairs
        if p.ndim == 2 and min(p.shape) > 1 and p.numel() <= _WHOLE
        if facts.base or _orthogonalizes(facts, group)
    ]
    whole = _whole(optimizer, facts, names, *matrices[step % len(matrices)]) if matrices else None
    twins = None if facts.base else _twins(optimizer, pairs)

    def ended(wraps: bool) -> Iterator[Event]:
        if whole and not wraps:
            yield whole()
        if twins and not wraps:
            yield Twins(facts.classes[0], twins)

    return ended


def _is_plain(weight: Tensor) -> bool:
    tensors = weight, weight.grad
    return all(t is not None and sampling.has_memory(t) and t.is_floating_point() for t in tensors)


def _orthogonalizes(facts: Updates, group: Group) -> bool:
    """Whether it says that it does."""
    says = "Muon" in facts.classes[0] or any(group.get(name) for name in _ITERATIONS)
    return says and group.get("use_muon", True) is not False


def _whole(
    optimizer: Optimizer, facts: Updates, names: Mapping[int, str], group: Group, weight: Any
) -> Callable[[], WholeUpdate]:
    def read() -> dict[str, Array]:
        state = {WEIGHT: weight, **(optimizer.state.get(weight) or {})}
        return {n: host.download(t) for n, t in state.items() if sampling.plain(t) is not None}

    before, gradient = read(), host.download(weight.grad)
    settings = {name: own for name, own in group.items() if purity.is_plain(own)}
    settings = states.settings_of(optimizer, group) | settings
    rule: Any = facts.base if facts.stock and not facts.hooked else "orthogonalizing"
    return lambda: WholeUpdate(
        facts.classes[0], rule, names[id(weight)], settings, gradient, before, read()
    )


def _twins(optimizer: Optimizer, pairs: list[tuple[Group, Tensor]]) -> dict[str, Array] | None:
    small = [pair for pair in pairs if pair[1].numel() <= _SMALL and not vars(pair[1])]
    # Weights of one shape are those that a careless optimizer would confuse.
    chosen = sorted(small, key=lambda pair: (-pair[1].ndim, pair[1].shape))[:_WEIGHTS]
    if not (
        chosen and _is_pure(optimizer) and all(_is_data(optimizer.state.get(p)) for _, p in chosen)
    ):
        return None
    ways: dict[str, Callable[[Any], object]] = {
        "same": lambda twin: None,
        "redrawn": lambda twin: torch.rand(1, device=chosen[0][1].device),
        "reversed": lambda twin: [
            own.reverse() for own in (twin.param_groups, *(g["params"] for g in twin.param_groups))
        ],
        "doubled": lambda twin: [group.update(lr=2 * group["lr"]) for group in twin.param_groups],
        "reloaded": _reload,
    }
    found = {}
    for name, prepare in ways.items():
        twin, weights = _twin(optimizer, chosen)
        try:
            with modes.same_random_state(weights):
                prepare(twin)
                inspect.unwrap(type(twin).step)(twin)
        except Exception:  # its code may need what a twin lacks
            continue
        changes = [new.float() - old.float() for new, (_, old) in zip(weights, chosen, strict=True)]
        found[name] = host.download(torch.cat([change.flatten().cpu() for change in changes]))
    return found


def _own(optimizer: Optimizer) -> dict[str, Any]:
    """What its class adds to torch's attributes. A scheduler adds a wrapper of `step`."""
    torchs = "state", "param_groups", "step", "_optimizer_", "_zero_grad", "_opt_called"
    return {
        name: own
        for name, own in vars(optimizer).items()
        if not name.startswith(torchs[3:]) and name not in torchs
    }


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(purity.is_plain, value)) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    is_small = type(value) is Tensor and sampling.has_memory(value) and value.numel() <= 16 * _SMALL
    return is_small or purity.is_plain(value)


def _is_pure(optimizer: Optimizer) -> bool:
    kinds = type(optimizer).__mro__
    members = [
        own
        for kind in kinds[: kinds.index(Optimizer)]
        for name, own in vars(kind).items()
        if not (name.startswith("__") and name != "__init__")
    ]
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return _is_data([_own(optimizer), groups]) and purity.is_pure(*members, owner=type(optimizer))


def _twin(optimizer: Optimizer, chosen: list[tuple[Group, Tensor]]) -> tuple[Any, list[Tensor]]:
    twin: Any = object.__new__(type(optimizer))
    groups: dict[int, Group] = {}
    state: dict[Tensor, Any] = defaultdict(dict)
    weights: list[Tensor] = []
    for group, weight in chosen:
        weights.append(own := nn.Parameter(weight.detach().clone()))
        own.grad = weight.grad.clone()  # type: ignore[union-attr]
        settings = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
        groups.setdefault(id(group), settings | {"params": []})["params"].append(own)
        if weight in optimizer.state:
            state[own] = copy.deepcopy(optimizer.state[weight])
    given = copy.deepcopy(_own(optimizer)) | {"state": state, "param_groups": list(groups.values())}
    Optimizer.__setstate__(twin, given)
    return twin, weights


def _reload(twin: Any) -> None:
    """Give it the attributes of a new optimizer, as a resumed run would."""
    taken = inspect.signature(type(twin)).parameters
    settings = {name: own for name, own in twin.defaults.items() if name in taken}
    fresh = type(twin)(
        [{"params": list(group["params"])} for group in twin.param_groups], **settings
    )
    fresh.load_state_dict(copy.deepcopy(twin.state_dict()))
    # A setting that the class keeps for itself has its default in `fresh`. A count has zero.
    counts = {name: 0 for name, own in _own(fresh).items() if type(own) is int and own == 0}
    vars(twin).update(counts, state=fresh.state)
