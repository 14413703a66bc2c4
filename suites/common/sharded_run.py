"""Trains a small model under one row of settings, and records each step.

Every call of a layer has an input and an output gradient of its own. No layer feeds another, so a
rounding that sound kernels may do differently cannot change a later code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from bitproof.harness.ranks.meshes import (
    grid,
    hosts,
    line,
    line_for_offload,
    sharing_reshard_meshes,
)
from bitproof.judge.arrays import DTYPES, to_numpy, torch_dtype

BATCH, STEPS, RATE, MAX_NORM = 32, 2, 4.0, 1.0
PARAM_DTYPES = {"mixed": "bf16", "fp16": "fp16"}


class Block(nn.Module):
    def __init__(self, count, calls, features):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*features) for _ in range(count))
        self.calls = calls

    def forward(self, *inputs):
        return tuple(self.layers[i](x) for i, x in zip(self.calls, inputs, strict=True))


class Model(nn.Module):
    """Two FSDP2 groups, and a layer in the root's."""

    def __init__(self, row, features):
        super().__init__()
        self.a = Block(2, [0, 1, *[1] * ("twice" in row)], features)
        self.usual = [0, *[1] * ("ignored" in row)]  # the layers of `b` that every pass calls
        self.b = Block(len(self.usual) + ("unused" in row or "rare" in row), self.usual, features)
        self.head = nn.Linear(*features)
        self.order = ["a", "b", *["a"] * ("again" in row)]

    def calls(self):
        """The name of the layer that takes each input."""
        return [*(f"{b}.layers.{i}" for b in self.order for i in getattr(self, b).calls), "head"]

    def forward(self, *inputs):
        rest, outputs = iter(inputs), []
        for block in (getattr(self, name) for name in self.order):
            outputs += block(*(next(rest) for _ in block.calls))
        return *outputs, self.head(next(rest))


@dataclass
class Step:
    calls: list  # the layers' names, by micro-batch
    data: list  # this replica's x and dy, by micro-batch and call
    results: list  # this rank's y and dgrad, likewise
    before: dict  # each whole parameter, by name
    grads: dict  # before clipping. None where there is none
    norm: float
    after: dict


@dataclass
class Stack:
    """What is under test."""

    shard: Callable  # as `bitproof.parallel.shard`
    clip: Callable  # (parameters, run) -> the norm
    split: Callable  # (layer, mesh, style, quantized_gather) -> a tensor-parallel layer
    convert: Callable = lambda model, quantized_gather: None


def style_of(layer):
    return "row" if layer.startswith("b.") else "column"


class Run:
    """Each shard of a weight has `rows` rows, but for the last under `odd`."""

    def __init__(self, row, device, seed, stack, rows):
        self.row, self.device, self.stack = row, device, stack
        self.rng = np.random.default_rng(seed)
        self.mesh, self.tp_mesh = self._meshes()
        # The ranks that split a layer share one batch.
        self.tp, self.tp_rank = (1, 0) if self.tp_mesh is None else _place(self.tp_mesh)
        self.replica, self.replicas = dist.get_rank() // self.tp, self.mesh.size()
        self.own_rng = np.random.default_rng([seed, 1 + self.replica])
        self.cast = next((DTYPES[PARAM_DTYPES[word]] for word in row if word in PARAM_DTYPES), None)
        self.dtype = DTYPES["bf16" if "bf16" in row else "fp32"] if self.cast is None else self.cast
        self.divisor = self.replicas * (1 + ("factor" in row))
        self.passes = 0
        width = rows * self.mesh.size(-1) * self.tp
        self.features = width, width - ("odd" in row)
        model = self.model = self._model()
        self.frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        first = {p: name for name, p in model.named_parameters()}
        self.names = {n: first[p] for n, p in model.named_parameters(remove_duplicate=False)}
        if self.tp_mesh is None:
            stack.convert(model, "gather" in row)
        groups = [type(model.head if "each" in row else model.a).__name__]
        with sharing_reshard_meshes():
            stack.shard(model, groups, **self._options())
        for block in (model.a, model.b) if {"ckpt", "reent"} & set(row) else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant="reent" in row)
        for group in (m for m in model.modules() if isinstance(m, FSDPModule) and "factor" in row):
            group.set_gradient_divide_factor(self.divisor)
            group.set_force_sum_reduction_for_comms(device.type == "cpu")  # gloo can only sum
        self.parameters = dict(model.named_parameters())
        optimizer = torch.optim.SGD(self.parameters.values(), RATE, foreach=False)
        self.steps = [self._step(optimizer) for _ in range(STEPS)]
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        self.saved = _local({name: state[name] for name in self.names if name in state})

    def part(self, whole, layer, side):
        """What this rank has of a call's "x" or "y", or of the gradient of either."""
        by_rows = (style_of(layer) == "column") == (side == "x")
        return np.array_split(whole, self.tp, 0 if by_rows else 1)[self.tp_rank]

    def _meshes(self):
        """That of FSDP2, and that of tensor parallelism."""
        kind, offload = self.device.type, "offload" in self.row
        if "tp" in self.row:
            both = grid(kind, 2, ("dp", "tp"), offload=offload)
            return both["dp"], both["tp"]
        counts = {"1xN": 1, "Nx1": dist.get_world_size(), "2xN": 2}
        for count in (counts[word] for word in self.row if word in counts):
            return grid(kind, count, ("replica", "shard"), offload=offload), None
        return line_for_offload(kind) if offload else line(kind), None

    def _model(self):
        model = Model(self.row, self.features)
        for parameter in model.parameters():
            parameter.data.copy_(torch.from_numpy(self.rng.standard_normal(parameter.shape) / 4))
        model.to(self.device, torch.bfloat16 if "bf16" in self.row else torch.float32)
        for name, layer in list(model.named_modules()) if self.tp_mesh else ():
            if isinstance(layer, nn.Linear):
                split = self.stack.split(layer, self.tp_mesh, style_of(name), "gather" in self.row)
                model.set_submodule(name, split)
        if "tied" in self.row:
            model.a.layers[0].weight = model.a.layers[1].weight
        if "frozen" in self.row:
            model.b.layers[0].weight.requires_grad_(False)
        if "ignored" in self.row:
            model.b.layers[1].to(torch_dtype(self.dtype)).requires_grad_(False)
        return model

    def _options(self):
        row = self.row
        dtype = None if self.cast is None else torch_dtype(self.cast)
        overrides = {}
        if "pairs" in row:
            overrides["reshard_after_forward"] = 2
        if "dim1" in row:
            overrides["shard_placement_fn"] = lambda parameter: Shard(parameter.ndim - 1)
        if "ignored" in row:
            overrides["ignored_params"] = set(self.model.b.layers[1].parameters())
        if {"sum16", "out32", "nocast"} & set(row):
            overrides["mp_policy"] = MixedPrecisionPolicy(
                dtype,
                reduce_dtype=torch.bfloat16 if "sum16" in row else torch.float32,
                output_dtype=torch.float32 if "out32" in row else None,
                cast_forward_inputs="nocast" not in row,
            )
        return {
            "mesh": self.mesh,
            "param_dtype": dtype,
            "reshard_after_forward": "keep" not in row,
            "offload": "offload" in row,
            "quantized_gather": "gather" in row,
        } | ({"overrides": overrides} if overrides else {})

    def _step(self, optimizer):
        row, model = self.row, self.model
        if "reload" in row and self.passes:
            model.load_state_dict({name: _negated(t) for name, t in model.state_dict().items()})
        before = _local(self.parameters)
        calls, data, results = [], [], []
        for is_last in (False, True) if {"accum", "nosync", "partial"} & set(row) else (True,):
            if "nosync" in row:
                model.set_requires_gradient_sync(is_last)
            if "partial" in row:
                model.set_requires_all_reduce(is_last)
            self.passes += 1
            calls_all = "rare" in row and self.passes % 2
            model.b.calls = range(len(model.b.layers)) if calls_all else model.usual
            calls.append(model.calls())
            data.append(self._batch())
            results.append(self._pass(calls[-1], data[-1]))
        grads = _local({name: p.grad for name, p in self.parameters.items()})
        norm = self.stack.clip(list(self.parameters.values()), self)
        self._update(optimizer)
        optimizer.zero_grad()
        before, grads, after = self._whole([before, grads, _local(self.parameters)])
        return Step(calls, data, results, before, grads, norm, after)

    @torch.no_grad()
    def _update(self, optimizer):
        """Split layers are updated shard by shard, since DTensor is slow to plan that for them."""
        for p in self.parameters.values() if self.tp_mesh else ():
            if isinstance(p.grad, DTensor) and p.grad.placements == p.placements:
                p.to_local().add_(p.grad.to_local(), alpha=-RATE)
                p.grad = None
        optimizer.step()

    def _batch(self):
        def draw(width):
            values = self.own_rng.standard_normal((BATCH * self.tp, width))
            return ((1 + self.replica) * values).astype(self.dtype)

        return [tuple(map(draw, self.features)) for _ in self.model.calls()]

    def _pass(self, calls, batch):
        is_cast = self.cast is not None and "nocast" not in self.row
        given = torch.float32 if is_cast else torch_dtype(self.dtype)
        xs, dys = (
            [
                torch.tensor(self.part(whole, layer, side).astype(np.float32), device=self.device)
                for layer, whole in zip(calls, wholes, strict=True)
            ]
            for side, wholes in zip("xy", zip(*batch, strict=True), strict=True)
        )
        xs = [x.to(given).requires_grad_() for x in xs]
        ys = self.model(*xs)
        torch.autograd.backward(ys, [dy.to(y.dtype) for y, dy in zip(ys, dys, strict=True)])
        return [{"y": to_numpy(y), "dgrad": to_numpy(x.grad)} for x, y in zip(xs, ys, strict=True)]

    def _whole(self, parts):
        """As this rank's replica has them. They travel on the host, apart from the run's groups."""
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, parts, hosts())
        return [
            {
                name: _joined([theirs[at][name] for theirs in everyone], self.parameters[name])
                for name in own
            }
            for at, own in enumerate(parts)
        ]


def _place(mesh):
    return mesh.size(), mesh.get_local_rank()


def _joined(by_rank, parameter):
    if by_rank[dist.get_rank()] is None or not isinstance(parameter, DTensor):
        return by_rank[dist.get_rank()]
    mesh = parameter.device_mesh

    def join(ranks):
        """FSDP2's dimension comes first in the mesh, and is split last."""
        if not ranks.ndim:
            return by_rank[int(ranks)]
        at = ranks.ndim - 1
        if parameter.placements[at].is_replicate():
            return join(ranks[..., mesh.get_local_rank(at)])
        return np.concatenate(
            [join(some) for some in ranks.unbind(-1)], parameter.placements[at].dim
        )

    return join(mesh.mesh)


def _negated(tensor):
    """Shard by shard, since DTensor is slow to plan that for a split layer."""
    if not isinstance(tensor, DTensor):
        return -tensor
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return DTensor.from_local(-tensor.to_local(), tensor.device_mesh, tensor.placements, **layout)


def _local(tensors):
    """Copies of this rank's parts. The product turns a backend's subclass into a plain tensor."""
    parts = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in tensors.items()}
    return {name: None if t is None else to_numpy(t.detach() * 1) for name, t in parts.items()}
