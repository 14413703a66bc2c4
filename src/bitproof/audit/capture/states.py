"""Reads what an optimizer keeps for one tensor, and which rule it says that it follows."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bitproof.audit.capture import host, sampling
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.sampling import Part
from bitproof.audit.capture.stacks import transformer_engine
from bitproof.audit.capture.weights import Link
from bitproof.audit.events import Array, State
from bitproof.oracle.optimizers import WEIGHT

_RULES = "SGD Adam Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop SparseAdam Adafactor Muon"
_TORCHS = {
    getattr(torch.optim, name): name for name in _RULES.split() if hasattr(torch.optim, name)
}
_STOCK = {inspect.unwrap(kind.step) for kind in _TORCHS}
_MOMENTS: tuple[str, ...] = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_MOMENTS += ("sum", "exp_inf", "square_avg", "grad_avg", "acc_delta", "prev", "step_size", "ax")
_SCALARS = "mu_product", "eta", "mu"
_MASTER = "master_param"


def gradient_of(tensor: Tensor) -> Tensor | None:
    """A gradient of another dtype than its tensor is kept beside `grad`."""
    own = getattr(tensor, "decoupled_grad", None)
    return own if isinstance(own, Tensor) else tensor.grad


def base_of(optimizer: Optimizer) -> str | None:
    """The class of torch's whose rule it has, unless it overrides that."""
    if transformer_engine.is_adam(optimizer):
        return "Adam"
    return next((_TORCHS[kind] for kind in type(optimizer).__mro__ if kind in _TORCHS), None)


def is_stock(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    is_engines = step.__module__.startswith(transformer_engine.PACKAGE)
    return step in _STOCK or (is_engines and transformer_engine.is_adam(optimizer))


def settings_of(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """By torch's names. Transformer Engine, apex and DeepSpeed keep one on the optimizer."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value[:2]))
        if isinstance(value, Tensor):
            return host.number(value) if sampling.has_memory(value) and value.numel() == 1 else None
        return value if isinstance(value, int | float) or hasattr(value, "__float__") else None

    mode = getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", None))
    own = {} if mode is None else {"decoupled_weight_decay": mode}
    return {name: plain(value) for name, value in (own | group).items() if name != "params"}


def master_of(optimizer: Optimizer, tensor: Tensor) -> Tensor | None:
    """The float32 copy that FusedAdam keeps in its state, once it has taken a step."""
    if not transformer_engine.is_adam(optimizer) or is_dtensor(tensor):
        return None
    found = transformer_engine.state_of(optimizer, tensor, _MASTER)
    return found and (found[0] if found[1] is None else found[0] * found[1].float())


def own_part(tensor: Tensor | None, link: Link) -> Part | None:
    """This rank's elements of one weight, in the stepped tensor or in one like it."""
    part = link.part(tensor, ())
    if part is None or part.occupied is not None:
        return part
    return Part(part.values, tuple(part.values.shape), partial=part.partial)


def state_of(
    optimizer: Optimizer, group: dict[str, Any], link: Link, turn: int, row: Tensor | None
) -> State | None:
    tensor = link.master
    if (weight := own_part(tensor, link)) is None:
        return None
    state = optimizer.state.get(tensor)
    state = state if isinstance(state, dict) else {}
    stored = {name: state.get(name) for name in _MOMENTS}
    scales: dict[str, Array] = {}
    for name in (*_MOMENTS, _MASTER) if transformer_engine.is_adam(optimizer) else ():
        if found := transformer_engine.state_of(optimizer, tensor, name):
            own = WEIGHT if name == _MASTER else name
            stored[own] = found[0]
            scales |= {} if found[1] is None else {own: host.number(found[1])}
    parts = {WEIGHT: weight} | {name: own_part(values, link) for name, values in stored.items()}
    samples = {
        name: part.sample(turn, row=row)
        for name, part in parts.items()
        if part and part.shape == weight.shape and not part.partial
    }
    count: Any = state.get("step", group.get("step"))
    is_tensor = isinstance(count, Tensor) and sampling.has_memory(count) and count.numel() == 1
    known = is_tensor or isinstance(count, int | float)
    tensors = {name: own for name, own in state.items() if isinstance(own, Tensor)}
    scalars = {n: host.number(t) for n, t in tensors.items() if n in _SCALARS and not t.ndim}
    has_more = any(own.numel() > 1 and name not in _MOMENTS for name, own in tensors.items())
    return State(
        samples, host.number(count) if known else None, bool(state), scales, scalars, has_more
    )
