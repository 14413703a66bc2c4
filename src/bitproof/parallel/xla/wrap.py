"""Wraps a model in torch-xla's FSDP, and clips its sharded gradients."""

import math
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.errors import BadInput
from bitproof.parallel.xla.checkpoint import tied_names, unwrapped_name
from bitproof.parallel.xla.launch import on_cpu
from bitproof.quant.delayed import DelayedState

Layers = Collection[type[nn.Module]]


def is_wrapped(module: object) -> bool:
    """Does not import torch-xla: until its FSDP is loaded, no module can be wrapped in it."""
    fsdp = sys.modules.get("torch_xla.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.XlaFullyShardedDataParallel)


def wrap(module: nn.Module, kwargs: dict[str, Any], checkpointed: Layers) -> nn.Module:
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    if "auto_wrap_policy" in kwargs and any(map(is_wrapped, module.modules())):
        warn("`auto_wrap_policy` is ignored, since at least one submodule is already wrapped")
        kwargs = {name: value for name, value in kwargs.items() if name != "auto_wrap_policy"}
    if not is_wrapped(module):
        defaults: dict[str, Any] = {}
        if on_cpu():
            defaults["pin_layout_in_collective_ops"] = False  # the CPU compiler cannot pin them
        if any(isinstance(layer, DelayedState) for layer in module.modules()):
            # By default, FSDP would round the delayed scales to `compute_dtype`.
            defaults["buffer_dtype"] = torch.float32
        tied = tied_names(module)
        module = XlaFullyShardedDataParallel(module, **defaults | kwargs)
        module._tied_names = tied  # type: ignore[assignment]
        _refuse_split(module, tied)
        if "auto_wrap_policy" in kwargs and sum(map(is_wrapped, module.modules())) == 1:
            warn("`auto_wrap_policy` matches no layer, so the whole model is one FSDP unit")
    # FSDP calls `auto_wrapper_callable` only on the layers that it wraps. Checkpoint the rest here.
    layers = [layer for layer in module.modules() if isinstance(layer, tuple(checkpointed))]
    if checkpointed and not layers:
        warn("`activation_checkpointing_policy` matches no layer, so nothing is recomputed")
    for layer in layers:
        checkpoint_once(layer)
    return module


def checkpoint_once(layer: nn.Module) -> nn.Module:
    from torch_xla.distributed.fsdp import checkpoint_module

    done = "_xla_checkpointed_forward_original" in vars(layer)
    return layer if done else checkpoint_module(layer)


def warn(message: str) -> None:
    warnings.warn(f"XLAFSDPStrategy: {message}", stacklevel=4)


def _refuse_split(root: nn.Module, tied: list[list[str]]) -> None:
    """Refuse tied weights in different FSDP units, since each unit would train its own copy."""
    units = [unwrapped_name(f"{n}.") for n, m in root.named_modules() if n and is_wrapped(m)]
    for names in tied:
        owners = {name: [unit for unit in units if name.startswith(unit)] for name in names}
        if any(owner != owners[names[0]] for owner in owners.values()):
            raise BadInput(
                f"{' and '.join(names)} are tied, but `auto_wrap_policy` puts them in different "
                "FSDP units, which unties them. Choose a policy that leaves them together"
            )


@torch.no_grad()
def grad_norm(model: Any, p: float) -> Tensor:
    """The gradient norm over all shards, the same on every rank. Nothing is copied to the host.

    torch-xla's own norm overflows float32, and for p = inf it runs the graph for each parameter.
    """
    local = _norm([grad.float() for grad in _grads(model)], p, model.xla_device)
    if model.world_size > 1:
        every = model.all_gather_op(local[None], groups=model.sharding_groups)
        return _norm([every], p, model.xla_device)
    return local


@torch.no_grad()
def clip_(model: Any, max_norm: float, norm: Tensor) -> None:
    """As on other devices, a `max_norm` of 0 or a norm that is not finite changes nothing."""
    if max_norm:
        factor = torch.full_like(norm, max_norm) / (norm + 1e-6)
        factor = torch.where(norm.isfinite() & (factor < 1), factor, 1)
        for grad in _grads(model):
            grad.mul_(factor)


def _grads(model: nn.Module) -> Iterator[Tensor]:
    return (p.grad for p in model.parameters() if p.grad is not None and p.numel())


def _norm(parts: list[Tensor], p: float, device: torch.device) -> Tensor:
    """The p-norm in float32, the widest type that a TPU has.

    Dividing by the largest magnitude first keeps the powers from overflowing.
    """
    if not parts:
        return torch.zeros((), device=device)
    top = torch.stack([part.abs().max() for part in parts]).max()
    nan = torch.stack([part.isnan().any() for part in parts]).any()  # XLA's max may drop a NaN
    norm = top
    if p != math.inf:
        # The compiler may multiply by the reciprocal, which must not be flushed as a subnormal.
        unit = top.clamp(max=2.0**126)
        powers = torch.stack([(part.abs() / unit).pow(p).sum() for part in parts])
        norm = torch.where(top.isfinite() & (top > 0), unit * powers.sum().pow(1 / p), top)
    return norm.masked_fill(nan, math.nan)
