"""Faults in the low-precision all-gather, and in the layers that use it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.parallel import gather
from bitproof.parallel.gather import Split, all_reduce_amax
from bitproof.parallel.weights import ShardedWeight
from bitproof.quant import Quantized
from bitproof.recipes import MXScaling, Recipe, Spec

TE = "NVIDIA/TransformerEngine"
MEGATRON = "NVIDIA/Megatron-LM"
CURRENT = "--recipe current --ranks 2"
MX = "--recipe mxfp8 --ranks 2"
GRID = "--recipe current --ranks 4"  # enough for a 2x2 mesh
Style = Literal["column", "row"]


class _Patched(Runtime):
    """The runtime, with the patch that `fault` returns applied while it gathers."""

    def fault(self, mesh: DeviceMesh) -> Any:
        raise NotImplementedError

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        with self.fault(mesh):
            return super().all_gather(x, spec, mesh, columnwise)

    def parallel_linear(
        self, linear: nn.Linear, recipe: Recipe, mesh: DeviceMesh, style: Style, quantized: bool
    ) -> nn.Module:
        layer = super().parallel_linear(linear, recipe, mesh, style, quantized)
        layer.forward = self.fault(mesh)(layer.forward)
        return layer


@planted(
    "all-gather", CURRENT, id="F15", source=f"{TE}#74", says="scale_inv of block|a BF16 gather"
)
class UnsharedAmax(_Patched):
    """Each rank casts with its own scale, and the gathered codes are decoded with one scale."""

    def fault(self, mesh: DeviceMesh) -> Any:
        return patch.object(gather, "all_reduce_amax", lambda amax, group: amax)


@planted("all-gather", GRID, id="F16", source=f"{MEGATRON}#442", says="scale_inv of block")
class AmaxOverDataParallel(_Patched):
    """On a 2D mesh the amax is always shared among replicas, not among a tensor's shards."""

    def fault(self, mesh: DeviceMesh) -> Any:
        replicas = mesh._get_root_mesh().get_group(0)
        return patch.object(gather, "all_reduce_amax", lambda a, _: all_reduce_amax(a, replicas))


@planted("all-gather", MX, id="F17", source="ml-explore/mlx#4072", says=r"expected 0xFF \(nan")
class AmaxDropsNaN(_Patched):
    """The shared amax keeps a NaN only if the first rank holds it."""

    def fault(self, mesh: DeviceMesh) -> Any:
        def lossy(amax: Tensor, group: ProcessGroup) -> Tensor:
            return all_reduce_amax(amax.masked_fill(amax.isnan() & (group.rank() > 0), 0), group)

        return patch.object(gather, "all_reduce_amax", lossy)


@planted("all-gather", MX, id="F18", source=f"{TE}#1455", says="scale_e8m0 of block .* got 0x00")
class GathersScalePadding(Runtime):
    """Each rank's MX scales are gathered with their padding, which displaces the next rank's."""

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        q = super().all_gather(x, spec, mesh, columnwise)
        if isinstance(spec, MXScaling) and not columnwise:
            scales = q.scales["scale_e8m0"]
            padded = [F.pad(s, (0, 0, 0, -len(s) % 128)) for s in scales.chunk(mesh.size())]
            scales.copy_(torch.cat(padded)[: len(scales)])
        return q


@planted("all-gather", CURRENT, id="F19", source="pytorch/ao#3982", says="SIGABRT|hung for over")
class UnpaddedShards(Runtime):
    """A short shard is sent as it is, so the ranks disagree on the size of the collective."""

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        codes = self.quantize(x, spec, False).codes
        dist.all_gather([codes.clone() for _ in range(mesh.size())], codes, mesh.get_group())
        return super().all_gather(x, spec, mesh, columnwise)


@planted("all-gather", MX, id="F20", source=f"{MEGATRON}#5615", says="columnwise: .* wrong code")
class IgnoresCuts(_Patched):
    """When a block spans two ranks, each rank scales its part by its own amax."""

    def fault(self, mesh: DeviceMesh) -> Any:
        return patch.object(Split, "cut", lambda *_: [])


@planted("all-gather", CURRENT, says="has shape")
class KeepsShardPadding(Runtime):
    """The rows that pad a short shard stay in the gathered tensor."""

    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool) -> Quantized:
        rows = max(Split.of(x, mesh.get_group()).rows)
        return super().all_gather(F.pad(x, (0, 0, 0, rows - len(x))), spec, mesh, columnwise)


@planted("all-gather", CURRENT, says="not low precision")
class GathersInHighPrecision(Runtime):
    """The gather silently falls back to high precision. Its result is still correct."""

    def parallel_linear(
        self, linear: nn.Linear, recipe: Recipe, mesh: DeviceMesh, style: Style, quantized: bool
    ) -> nn.Module:
        return super().parallel_linear(linear, recipe, mesh, style, False)

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **{**options, "quantized_gather": False})


@planted("all-gather", CURRENT, says="step 1: y")
class GathersStaleWeights(Runtime):
    """A shard is quantized once, and those codes are sent in every later step."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **options)
        first = cache(ShardedWeight.fsdp_pre_all_gather)
        stale = patch.object(ShardedWeight, "fsdp_pre_all_gather", lambda w, mesh: first(w, mesh))
        model.forward = stale(model.forward)


@planted("all-gather", CURRENT, says="step 0: y against an fp32 gather")
class TakesAnotherLayersScale(Runtime):
    """A gathered weight gets the scale of another layer, as when two CUDA streams race."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **options)
        sound = ShardedWeight.fsdp_pre_all_gather
        forward = model.forward

        def racing_forward(x: Tensor) -> Tensor:
            scales: list[Tensor] = []

            def racing(weight: ShardedWeight, mesh: DeviceMesh) -> Any:
                (payload,), layouts = sound(weight, mesh)
                scales.append(payload[-4:])  # a float32 scale ends the payload
                return [torch.cat([payload[:-4], scales[0]])], layouts

            with patch.object(ShardedWeight, "fsdp_pre_all_gather", racing):
                return forward(x)

        model.forward = racing_forward


@planted("all-gather", CURRENT, says="wgrad against the oracle")
class SumsGradients(Runtime):
    """FSDP2 sums the ranks' gradients where it should average them."""

    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        super().shard(model, layers, **options)
        for module in model.modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)


@planted("all-gather", CURRENT, says="no longer tied")
class Unties(Runtime):
    """Conversion gives each layer a new weight, which unties those that were shared."""

    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool
    ) -> None:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.weight = nn.Parameter(module.weight.detach().clone())
        super().convert(model, recipe, skip, quantized_gather)
