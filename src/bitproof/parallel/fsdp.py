"""Applies FSDP2 to a model: one group for each layer of a class, and one for the rest."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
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
from bitproof.parallel.idle_experts import expert_lists, reduce_idle_experts
from bitproof.parallel.weights import Gathering, ShardedWeight, copies_sent, with_local
from bitproof.quant.conversion import quantized_weights
from bitproof.quant.delayed import DelayedState
from bitproof.recipes import DelayedScaling, Spec, rotates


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
    overrides: Mapping[str, Any] | None = None,
) -> Sharding:
    """Shard in place. Convert the model before this, and build the optimizer after it.

    `layers` are classes or their names. `mesh` is all ranks by default; a 2D one, replicas by
    shards, gives HSDP. Shards keep their dtype and are gathered as `param_dtype`, or as codes with
    `quantized_gather`. Gradients are averaged in float32. `overrides` are further arguments of
    `fully_shard`, and replace those that this function would pass.
    """
    if mesh is None:
        device = next(model.parameters()).device.type
        mesh = init_device_mesh(device, (dist.get_world_size(),))
    own, in_root = _find_layers(model, [layers] if isinstance(layers, str | type) else layers)
    pinned = mesh.device_type != "cpu"  # pinning needs an accelerator
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32),
        "reshard_after_forward": reshard_after_forward,
        "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if offload else OffloadPolicy(),
        **(overrides or {}),
    }
    quantized, unquantized = _wrap(model, options) if quantized_gather else ([], {})
    for module in model.modules():
        if isinstance(module, DelayedState):
            module.groups += tuple(mesh.get_all_groups())
    for layer in (*reversed(own.values()), model):  # inner layers first
        fully_shard(layer, **options)
    reduce_idle_experts(model)
    return Sharding(list(own), in_root, quantized, unquantized)


def _find_layers(
    model: nn.Module, kinds: Iterable[type[nn.Module] | str]
) -> tuple[dict[str, nn.Module], list[str]]:
    """The layers that can have a group of their own, and the names of those that cannot."""
    modules = {name: module for name, module in model.named_modules() if module is not model}
    chosen: set[nn.Module] = set()
    for kind in kinds:
        name = kind if isinstance(kind, str) else kind.__name__
        hits = [m for m in modules.values() if name in (c.__name__ for c in type(m).__mro__)]
        if not hits:
            raise unknown("layer class", name, sorted({type(m).__name__ for m in modules.values()}))
        chosen.update(hits)
    # Ranks call different experts, and so would gather each other's weights.
    for parent, experts in reversed(expert_lists(model)):
        if inside := chosen.intersection(experts.modules()):
            chosen = chosen - inside | {parent}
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


def _wrap(model: nn.Module, options: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Make weights gather as codes. Returns the layers that do, and why each other does not."""
    if options.get("shard_placement_fn") or type(options["reshard_after_forward"]) is int:
        raise BadInput("quantized_gather takes no shard_placement_fn, nor a size to reshard to")
    users: dict[int, dict[str, Spec | None]] = {}  # the spec under which each reads a parameter
    for name, module in model.named_modules():
        recipes = quantized_weights(module)
        for key, parameter in module.named_parameters(recurse=False):
            spec = recipes[key].weight if key in recipes else None
            users.setdefault(id(parameter), {})[name] = spec
    layers = {name: m for name, m in model.named_modules() if quantized_weights(m)}
    if not layers:
        raise BadInput("quantized_gather needs quantized layers: call bitproof.convert first")
    ignored = set(map(id, options.get("ignored_params") or ()))
    wrapped: dict[int, nn.Parameter] = {}
    left = {}
    for name, layer in layers.items():
        for key, recipe in quantized_weights(layer).items():
            weight = getattr(layer, key)
            if others := [
                user for user, spec in users[id(weight)].items() if spec != recipe.weight
            ]:
                left[name] = f"its weight is tied to {others[-1]}, which needs it in high precision"
            elif id(weight) in ignored:
                left[name] = "FSDP2 ignores its weight"
            else:
                try:
                    wrapped[id(weight)] = _as_sharded_weight(weight, recipe.weight, options)
                except BadInput as error:
                    raise BadInput(
                        f"cannot gather {name or 'the layer'} as codes: {error}"
                    ) from None
    for layer in layers.values():
        for key in quantized_weights(layer):
            setattr(layer, key, wrapped.get(id(getattr(layer, key)), getattr(layer, key)))
        layer.register_state_dict_post_hook(_save_plain_weights)
    return [name for name in layers if name not in left], left


def _as_sharded_weight(weight: Tensor, spec: Spec, options: Mapping[str, Any]) -> nn.Parameter:
    local, mesh = to_local_if_dtensor(weight.detach()), options["mesh"]
    if isinstance(spec, DelayedScaling):
        raise BadInput("delayed scaling reads the amax of the high-precision weight")
    if local.ndim == 3 and rotates(spec):
        raise BadInput("the weights of experts are gathered without a Hadamard transform")
    for columnwise in copies_sent(spec) if local.ndim == 2 else ():
        check_exact(spec, columnwise, Split.chunks(len(local), mesh.get_group(mesh.ndim - 1)))
    how = Gathering(spec, tuple(local.shape), options["mp_policy"].param_dtype)
    return nn.Parameter(with_local(weight, ShardedWeight(local, how)), weight.requires_grad)


def _save_plain_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Put a plain view of each weight in `state_dict`, so that it loads without bitproof."""
    for key in (prefix + name for name in quantized_weights(module)):
        if isinstance(local := to_local_if_dtensor(state[key]), ShardedWeight):
            state[key] = with_local(state[key], local.plain)
