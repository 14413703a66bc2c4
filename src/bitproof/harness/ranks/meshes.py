"""Device meshes for cases. Each is made once, since making one opens connections."""

from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@cache
def line(device: str, name: str = "dp") -> DeviceMesh:
    """A 1D mesh of all ranks."""
    return init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=(name,))


@cache
def two_rows(device: str, outer: str, inner: str) -> DeviceMesh:
    """A 2D mesh of all ranks, whose outer dimension has size 2."""
    return init_device_mesh(device, (2, dist.get_world_size() // 2), mesh_dim_names=(outer, inner))


def is_grid(world: int) -> bool:
    """Whether `two_rows` has more than one rank along both of its dimensions."""
    return world >= 4 and world % 2 == 0
