"""Applies FSDP2 to a model: one group for each layer of a class, and one for the rest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from bitproof.errors import BadInput, unknown
from bitproof.parallel.gather import Split, check_exact
from bitproof.parallel.grad_norm import to_local_if_dtensor
from bitproof.parallel.weights import Gathering, ShardedWeight, copies_sent, with_local
from bitproof.quant import Linear
from bitproof.quant.delayed import DelayedState
from bitproof.recipes import DelayedScaling


@dataclass(frozen=True)
class Sharding:
    """What `shard` did, by module name."""

    groups: list[str]  # layers with an FSDP2 group of their own
    in_root: list[str]  # layers that stay in the root's group, since they share a parameter
    quantized: list[str]  # layers whose weight is gathered as codes
    unquantized: dict[str, str]  # quantized layers whose weight is not, and why


def shard(
    model: nn.Module,
    layers: Iterable[type[nn.Module] | str] | type[nn.Module] | str = (),
    *,
    mesh: DeviceMesh | None = None,
    param_dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
    offload: bool = False,
    quantized_gather: bool = False,
) -> Sharding:
    """Shard in place. Convert the model before this, and build the optimizer after it.

    `layers` are classes or their names. `mesh` is all ranks by default; a 2D one, replicas by
    shards, gives HSDP. Shards keep their dtype and are gathered as `param_dtype`, or as codes with
    `quantized_gather`. Gradients are averaged in float32.
    """
    if mesh is None:
        device = next(model.parameters()).device.type
        mesh = init_device_mesh(device, (dist.get_world_size(),))
    own, in_root = _find_layers(model, [layers] if isinstance(layers, str | type) else layers)
    quantized, unquantized = _wrap(model, mesh, param_dtype) if quantized_gather else ([], {})
    for module in model.modules():
        if isinstance(module, DelayedState):
            module.groups += tuple(mesh.get_all_groups())
    pinned = mesh.device_type != "cpu"  # pinning needs an accelerator
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32),
        "reshard_after_forward": reshard_after_forward,
        "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if offload else OffloadPolicy(),
    }
    for layer in (*reversed(own.values()), model):  # inner layers first
        fully_shard(layer, **options)
    return Sharding(list(own), in_root, quantized, unquantized)


def _find_layers(
    model: nn.Module, kinds: Iterable[type[nn.Module] | str]
) -> tuple[dict[str, nn.Module], list[str]]:
    """The layers that can have a group of their own, and the names of those that cannot."""
    modules = {name: module for name, module in model.named_modules() if module is not model}
    chosen = set()
    for kind in kinds:
        name = kind if isinstance(kind, str) else kind.__name__
        hits = [m for m in modules.values() if name in (c.__name__ for c in type(m).__mro__)]
        if not hits:
            raise unknown("layer class", name, sorted({type(m).__name__ for m in modules.values()}))
        chosen.update(hits)
    everywhere = _uses(model)
    found = {name: module for name, module in modules.items() if module in chosen}
    shared = [
        name
        for name, module in found.items()
        if any(everywhere[key] > count for key, count in _uses(module).items())
    ]
    return {name: module for name, module in found.items() if name not in shared}, shared


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _wrap(
    model: nn.Module, mesh: DeviceMesh, dtype: torch.dtype | None
) -> tuple[list[str], dict[str, str]]:
    """Make weights gather as codes. Returns the layers that do, and why each other does not."""
    users: dict[int, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(id(parameter), {})[name] = module
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Linear)}
    if not layers:
        raise BadInput("quantized_gather needs quantized layers: call bitproof.convert first")
    wrapped: dict[int, nn.Parameter] = {}
    left = {}
    for name, layer in layers.items():
        spec = layer.recipe.weight
        for other, user in users[id(layer.weight)].items():
            if not isinstance(user, Linear) or user.recipe.weight != spec:
                left[name] = f"its weight is tied to {other}, which needs it in high precision"
        if name not in left:
            try:
                wrapped[id(layer.weight)] = _as_sharded_weight(layer, mesh, dtype)
            except BadInput as error:
                raise BadInput(f"cannot gather {name or 'the layer'} as codes: {error}") from None
    for layer in layers.values():
        layer.weight = wrapped.get(id(layer.weight), layer.weight)
        layer.register_state_dict_post_hook(_save_plain_weight)
    return [name for name in layers if name not in left], left


def _as_sharded_weight(layer: Linear, mesh: DeviceMesh, dtype: torch.dtype | None) -> nn.Parameter:
    spec, local = layer.recipe.weight, to_local_if_dtensor(layer.weight.detach())
    if isinstance(spec, DelayedScaling):
        raise BadInput("delayed scaling reads the amax of the high-precision weight")
    for columnwise in copies_sent(spec):
        check_exact(spec, columnwise, Split.chunks(len(local), mesh.get_group(mesh.ndim - 1)))
    weight = ShardedWeight(local, Gathering(spec, tuple(local.shape), dtype))
    return nn.Parameter(with_local(layer.weight, weight), layer.weight.requires_grad)


def _save_plain_weight(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Put a plain view of the weight in `state_dict`, so that it loads without bitproof."""
    weight = state[f"{prefix}weight"]
    if isinstance(local := to_local_if_dtensor(weight), ShardedWeight):
        state[f"{prefix}weight"] = with_local(weight, local.plain)
