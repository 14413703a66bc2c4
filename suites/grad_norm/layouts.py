"""Ways to spread gradients over ranks. Every rank draws the whole of each, and keeps its part."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bitproof.harness.ranks.meshes import is_grid, line, line_for_offload, two_rows
from bitproof.parallel import shard

LAYOUTS = {}


@dataclass
class Grads:
    """The parameters of this rank, and the whole gradients of the whole model."""

    device: str
    draw: object  # shape -> a whole gradient, as a torch tensor
    parameters: list = field(default_factory=list)
    whole: list = field(default_factory=list)
    fsdp_group: object = None
    tp_group: object = None
    pp_group: object = None
    pp_mesh: object = None
    offloaded: bool = False

    def add(self, shape, mesh=None, *placements, here=True):
        whole = self._next(shape)
        if here:
            self._attach(whole if mesh is None else _spread(whole, mesh, placements))

    def add_partial(self, shape, mesh, op):
        """The ranks' terms partly cancel, so their norm cannot pass for that of the sum."""
        whole = self._next(shape)
        n = mesh.size()
        term = whole * (n if op == "avg" else 1) if mesh.get_local_rank() == 0 else 0 * whole
        term += whole.flip(0) * (n - 1 if mesh.get_local_rank() == 0 else -1)
        self._attach(DTensor.from_local(term, mesh, [Partial(op)]), _spread(whole, mesh, None))

    def adopt(self, model):
        """Gradients in the layouts that torch's own wrappers gave to the parameters."""
        for parameter in model.parameters():
            grad = _spread(self._next(parameter.shape), parameter.device_mesh, parameter.placements)
            parameter.grad = grad.to(parameter.device)
            self.parameters.append(parameter)

    def _next(self, shape):
        whole = self.draw(shape)
        self.whole.append(whole.double().numpy().copy())
        return whole.to(self.device)

    def _attach(self, grad, like=None):
        self.parameters.append(nn.Parameter((grad if like is None else like).clone()))
        self.parameters[-1].grad = grad

    def local(self):
        """This rank's gradients, in float64."""
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        grads = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]
        return [np.array(grad.double().cpu().numpy()) for grad in grads]


def _spread(whole, mesh, placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def layout(fits=lambda world: True, forms=("meshes", "groups")):
    def register(build):
        build.fits, build.forms = fits, forms
        LAYOUTS[build.__name__] = build
        return build

    return register


def several(world):
    return world > 1


def _fsdp(grads, *rows):
    mesh = line(grads.device)
    for count in rows:
        grads.add((count, 3), mesh, Shard(0))
    grads.fsdp_group = mesh.get_group()


@layout(forms=["meshes"])
def replicas(grads, world):
    """As under DDP: plain tensors, the same on every rank."""
    grads.add((5, 3))
    grads.add(())


@layout(forms=["groups"])
def plain_shards(grads, world):
    """As under FSDP1, or with experts: plain tensors, and each rank has its own."""
    for rank in range(world):
        grads.add((4, 3), here=rank == dist.get_rank())
    grads.fsdp_group = dist.group.WORLD


@layout()
def fsdp(grads, world):
    _fsdp(grads, 2 * world, world)


@layout(several)
def uneven(grads, world):
    _fsdp(grads, 3 * world - 1, 2 * world)


@layout(several)
def empty_shard(grads, world):
    _fsdp(grads, world - 1, 2 * world)


@layout(several)
def plain_among_shards(grads, world):
    _fsdp(grads, 2 * world)
    grads.add((7,))


@layout(several)
def tensor_parallel(grads, world):
    mesh = line(grads.device, "tp")
    for placement in (Shard(0), Shard(1), Replicate()):
        grads.add((2 * world, world), mesh, placement)
    grads.tp_group = mesh.get_group()


@layout(several)
def partial(grads, world):
    """A norm's weight under sequence parallelism, before its gradient is reduced."""
    mesh = line(grads.device, "tp")
    grads.add((world, 3), mesh, Shard(0))
    grads.add_partial((8,), mesh, "sum")
    grads.add_partial((8,), mesh, "avg")
    grads.tp_group = mesh.get_group()


@layout(is_grid)
def hsdp(grads, world):
    mesh = two_rows(grads.device, "replica", "shard")
    grads.add((world, 3), mesh, Replicate(), Shard(0))
    grads.fsdp_group = mesh.get_group("shard")


@layout(is_grid, forms=["groups"])
def hsdp_world_group(grads, world):
    hsdp(grads, world)
    grads.fsdp_group = dist.group.WORLD


@layout(is_grid)
def mixed_meshes(grads, world):
    """The second dimension is not named `tp`, and one gradient lives on the first alone."""
    mesh = two_rows(grads.device, "dp", "model")
    grads.add((4, world), mesh, Shard(0), Shard(1))
    grads.add((4, 3), mesh, Shard(0), Replicate())
    grads.add((4, 3), mesh["dp"], Shard(0))
    grads.fsdp_group, grads.tp_group = mesh.get_all_groups()


@layout(is_grid)
def experts(grads, world):
    """Dense weights on one mesh, and experts on another arrangement of the same ranks."""
    _fsdp(grads, world)
    grads.add((world // 2, 4, 2), two_rows(grads.device, "edp", "ep"), Shard(1), Shard(0))


@layout(lambda world: world % 2 == 0)
def pipeline(grads, world):
    mesh = two_rows(grads.device, "pp", "dp")
    for stage in range(2):
        grads.add((world, 3), mesh["dp"], Shard(0), here=stage == mesh.get_local_rank("pp"))
    grads.pp_group, grads.fsdp_group = mesh.get_all_groups()
    grads.pp_mesh = mesh["pp"]


def _model(grads, width):
    return nn.Sequential(nn.Linear(2, width), nn.Linear(width, 2)).to(grads.device)


@layout()
def offloaded_model(grads, world):
    """On GPUs the mesh has gloo too, which torch's clipping needs. The group has NCCL alone."""
    model = _model(grads, 2 * world)
    model[1] = nn.Linear(2 * world, world).to(grads.device)
    shard(model, nn.Linear, mesh=line_for_offload(grads.device), offload=True)
    grads.adopt(model)
    grads.fsdp_group = line(grads.device).get_group()
    grads.offloaded = True


@layout(is_grid)
def fsdp_tp_model(grads, world):
    model = _model(grads, 2 * world)
    mesh = two_rows(grads.device, "dp", "tp")
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    shard(model, mesh=mesh["dp"])
    grads.adopt(model)
    grads.fsdp_group, grads.tp_group = mesh.get_all_groups()


def build(layout, device, rng, *, dtypes=(torch.float32,), size=1.0, peak=None):
    """Gradients of nonzero integers up to 7, times `size`. Even float32 sums their powers exactly.

    The gradient whose index is `peak` gets the largest magnitude, in its last element.
    """

    def draw(shape):
        values = np.array(rng.integers(1, 8, shape) * rng.choice([-1.0, 1.0], shape))
        if len(grads.whole) == peak:
            values.flat[-1] = -12
        return torch.tensor(values * size).to(dtypes[len(grads.whole) % len(dtypes)])

    grads = Grads(device, draw)
    layout(grads, dist.get_world_size())
    return grads
