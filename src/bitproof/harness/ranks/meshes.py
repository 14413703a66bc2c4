"""Device meshes for cases. Each is made once, since making one opens connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fully_shard

_RESHARD_MESHES: dict[tuple[int, str], Any] = {}


@cache
def line(device: str, name: str = "dp") -> DeviceMesh:
    """A 1D mesh of all ranks."""
    return init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=(name,))


@cache
def two_rows(device: str, outer: str, inner: str) -> DeviceMesh:
    """A 2D mesh of all ranks, whose outer dimension has size 2."""
    return init_device_mesh(device, (2, dist.get_world_size() // 2), mesh_dim_names=(outer, inner))


@cache
def grid(device: str, rows: int, names: tuple[str, str], *, offload: bool) -> DeviceMesh:
    """A 2D mesh of all ranks. With `offload`, it can also reduce CPU tensors."""
    both = dict.fromkeys(names, "cpu:gloo,cuda:nccl") if offload and device == "cuda" else None
    shape = rows, dist.get_world_size() // rows
    return init_device_mesh(device, shape, mesh_dim_names=names, backend_override=both)  # type: ignore[arg-type]


@cache
def line_for_offload(device: str) -> DeviceMesh:
    """A 1D mesh of all ranks that can also reduce CPU tensors, as torch needs under offload."""
    group = dist.new_group(backend="cpu:gloo,cuda:nccl" if device == "cuda" else None)
    return DeviceMesh.from_group(group, device, mesh_dim_names=("dp",))


@cache
def hosts(purpose: str = "data") -> dist.ProcessGroup:
    """All ranks on gloo, for what a check itself sends between them. Each purpose has its own."""
    return dist.new_group(backend="gloo")


@contextmanager
def sharing_reshard_meshes() -> Iterator[None]:
    """Under `reshard_after_forward=2`, FSDP2 makes a mesh for each of its groups, and frees none.

    Over a suite, their threads slow every collective, and each would hold memory on a GPU.
    """
    make = _fsdp_init._get_post_forward_mesh_info

    def shared(reshard: bool | int, info: Any) -> Any:
        key = reshard, str(info.mesh.mesh.tolist())
        if isinstance(reshard, bool) or reshard == info.shard_mesh_size:  # no mesh is made
            return make(reshard, info)
        if key not in _RESHARD_MESHES:
            _RESHARD_MESHES[key] = make(reshard, info)
        return _RESHARD_MESHES[key]

    with patch.object(_fully_shard, "_get_post_forward_mesh_info", shared):
        yield


def is_grid(world: int) -> bool:
    """Whether `two_rows` has more than one rank along both of its dimensions."""
    return world >= 4 and world % 2 == 0
