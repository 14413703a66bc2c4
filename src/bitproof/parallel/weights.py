"""The tensor subclass through which FSDP2 gathers a weight as codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from bitproof.parallel.experts import ExpertPayload
from bitproof.parallel.gather import Layout, QuantizedShard, Split, joint_payload
from bitproof.quant.ops import flatten
from bitproof.quant.weight import QuantizedWeight
from bitproof.recipes import Spec, transposes

aten = torch.ops.aten
Layouts = list[Layout] | ExpertPayload  # how to read what was gathered
# The operators by which FSDP2 turns a parameter into a shard. Any other returns a plain tensor.
_KEEP_TYPE = {
    aten.as_strided.default,
    aten.detach.default,
    aten.empty_like.default,
    aten.new_zeros.default,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.view.default,
    aten._pin_memory.default,
    aten._to_copy.default,
}


@dataclass(frozen=True)
class Gathering:
    spec: Spec
    shape: tuple[int, ...]  # of the weight before FSDP2 shards it
    dtype: torch.dtype | None  # the dtype to which a high-precision gather would cast


class ShardedWeight(Tensor):
    """A high-precision shard, which is quantized each time that it is gathered."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, plain: Tensor, how: Gathering) -> "ShardedWeight":
        return Tensor._make_wrapper_subclass(
            cls,
            plain.shape,
            strides=plain.stride(),
            storage_offset=plain.storage_offset(),
            dtype=plain.dtype,
            device=plain.device,
        )

    def __init__(self, plain: Tensor, how: Gathering) -> None:
        self.plain = plain
        self.how = how

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: t.plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if func in _KEEP_TYPE:
            return tree_map_only(Tensor, lambda t: cls(t, args[0].how), result)
        return args[0] if result is plain_args[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], Gathering]:
        return ["plain"], self.how

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], how: Gathering, shape: Sequence[int], stride: Sequence[int]
    ) -> "ShardedWeight":
        return ShardedWeight(inner["plain"], how)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain})"

    # FSDP2 also accepts this hook with five arguments. But then, on a rank with a short shard, it
    # requires each payload to have the padded shard's shape, which packed codes and scales do not.
    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[list[Tensor], Layouts]:
        spec, shape = self.how.spec, self.how.shape
        x = self.plain.detach().to(self.how.dtype or self.dtype).reshape(-1, *shape[1:])
        if len(shape) == 3:
            experts = ExpertPayload(spec, shape, copies_sent(spec), mesh.size(-1))
            return [experts.pack(x)], experts
        split = Split.chunks(shape[0], mesh.get_group(mesh.ndim - 1))
        shards = [QuantizedShard(x, spec, columnwise, split) for columnwise in copies_sent(spec)]
        # The copies travel as one tensor: on a single rank, FSDP2 passes on only the first.
        return [joint_payload(shards)], [shard.layout for shard in shards]

    def fsdp_post_all_gather(
        self,
        payloads: Sequence[Tensor],
        layouts: Layouts,
        param_dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> tuple[Tensor, list[Tensor]] | None:
        (gathered,) = payloads
        parts = _assemble(gathered, layouts)
        if out is None:
            parts = [part.clone() for part in parts]  # FSDP2 frees each one's whole storage
            return QuantizedWeight(parts, self.how.shape, param_dtype), parts
        weight: Any = out._local_tensor if isinstance(out, DTensor) else out
        for old, new in zip(weight.parts(), parts, strict=True):
            old.data.copy_(new)  # autograd has saved these, and must see no change
        return None


def _assemble(gathered: Tensor, layouts: Layouts) -> list[Tensor]:
    """The parts of a `QuantizedWeight`."""
    if isinstance(layouts, ExpertPayload):
        return layouts.unpack(gathered)
    sizes = [layout.nbytes for layout in layouts]
    copies = gathered.view(layouts[0].world, sum(sizes)).split(sizes, dim=1)
    row, *sent = (layout.assemble(data) for layout, data in zip(layouts, copies, strict=True))
    return [*flatten(row), *flatten(sent[0] if sent else row.transposed())]


def copies_sent(spec: Spec) -> tuple[bool, ...]:
    """The value of `columnwise` for each copy of the weight that has to be gathered."""
    return (False,) if transposes(spec) else (False, True)


def with_local(tensor: Tensor, local: Tensor) -> Tensor:
    """A DTensor like `tensor` whose shard is `local`, or just `local` if `tensor` is plain."""
    if not isinstance(tensor, DTensor):
        return local
    mesh, placements = tensor.device_mesh, tensor.placements
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
