"""Faults that show only under two settings of a sharded run at once, or under an unusual one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitproof.audit.capture.internals import in_backward
from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.recipes import Recipe

ROWS = "--recipe current --ranks 2 --case combination/*"
FEWEST = "(?s)fewest settings that fail: "


@planted(
    "all-gather", ROWS, id="F37", source="NVIDIA/Megatron-LM#6965", says=FEWEST + "[^;]*twice\\."
)
class FirstCallOverwrites(Runtime):
    """If a layer is called twice in a pass, the first call's wgrad overwrites the second's."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **options)
        called: set[nn.Module] = set()
        model.register_forward_pre_hook(lambda *_: called.clear())

        def forward(layer: Any, original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            weight = layer.weight
            if (
                layer in called
                and weight.requires_grad
                and torch.is_grad_enabled()
                and not in_backward()
            ):
                layer._parameters["weight"] = weight.view(weight.shape)
                layer.weight.register_hook(torch.zeros_like)
            called.add(layer)
            try:
                return original(x)
            finally:
                layer._parameters["weight"] = weight

        for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
            layer.forward = partial(forward, layer, layer.forward)  # type: ignore[method-assign]


@planted(
    "all-gather",
    ROWS,
    id="F38",
    source="deepspeedai/DeepSpeed#7967",
    says=FEWEST + "CPU offload; two micro-batches\\.",
)
class OffloadKeepsFirstGradient(Runtime):
    """Under offload, only the first micro-batch's gradient reaches the host."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **options)
        earlier: dict[Tensor, Tensor] = {}
        shards = [p for p in model.parameters() if p.requires_grad and options.get("offload")]

        def remember(*_: object) -> None:
            earlier.clear()
            earlier.update({p: p.grad.clone() for p in shards if p.grad is not None})

        def restore(shard: Tensor) -> None:
            shard.grad = earlier.get(shard, shard.grad)

        model.register_forward_pre_hook(remember)
        for shard in shards:
            shard.register_post_accumulate_grad_hook(restore)


@planted(
    "all-gather",
    ROWS,
    id="F39",
    source="pytorch/ao#1873",
    says=FEWEST + "the quantized all-gather; a frozen",
)
class GatherThaws(Runtime):
    """Preparing a weight for the quantized all-gather makes it trainable again."""

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        super().convert(model, recipe, skip, quantized_gather)
        for module in model.modules():
            if quantized_gather and isinstance(module, nn.Linear):
                module.weight.requires_grad_()


@planted(
    "all-gather",
    ROWS,
    id="F40",
    source="verl-project/verl#7493",
    says=FEWEST + "a mesh of replicas with one shard each\\.",
)
class ReplicasNotReduced(Runtime):
    """If each replica has one shard, gradients are reduced over that shard's group alone."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        mesh = options["mesh"]
        if mesh.ndim == 2 and mesh.size(1) == 1:
            options["mesh"] = mesh[mesh.mesh_dim_names[1]]
        super().shard(model, layers, **options)
