"""Distributed backends with one fault each, to show that the checks on ranks can fail."""

import math
import os
import signal
import time
from functools import cache
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

import bitproof
from bitproof.backends.runtime import Runtime
from bitproof.parallel import clip_grad_norm_, gather, grad_norm, norms
from bitproof.parallel.grad_norm import clip_grad_by_total_norm_fp32, to_local_if_dtensor
from bitproof.parallel.weights import ShardedWeight


def _by_hand(norm_of_local, combine=dist.ReduceOp.SUM, power=2):
    def clip(parameters, max_norm, norm_type=2.0):
        parameters = list(parameters)
        local = torch.cat([to_local_if_dtensor(p.grad).flatten() for p in parameters])
        total = norm_of_local(local).double() ** power
        dist.all_reduce(total, combine)
        clip_grad_by_total_norm_fp32(parameters, max_norm, total.item() ** (1 / power))
        return total.item() ** (1 / power)

    return clip


counts_replicas = _by_hand(lambda x: x.double().norm())
averages_ranks = _by_hand(lambda x: x.double().norm(), dist.ReduceOp.AVG, power=1)
keeps_bf16 = _by_hand(lambda x: x.norm())
squares_in_fp16 = _by_hand(lambda x: x.square().double().sum().sqrt())
signed_maximum = _by_hand(lambda x: x.max(), dist.ReduceOp.MAX, power=1)
max_drops_nan = _by_hand(lambda x: x.abs().max(), dist.ReduceOp.MAX, power=1)


def clips_each_stage(parameters, max_norm, norm_type=2.0, pp_group=None):
    return clip_grad_norm_(parameters, max_norm, norm_type)


def returns_early(parameters, max_norm, fsdp_group):
    if all(parameter.grad is None for parameter in parameters):
        return 0.0
    return grad_norm.fsdp2_clip_grad_norm(parameters, max_norm, fsdp_group)


def returns_partial(parameters, max_norm):
    share = torch.tensor(clip_grad_norm_(parameters, max_norm) / dist.get_world_size())
    return DTensor.from_local(share, parameters[0].device_mesh, [Partial()])


def exhausts_generator(parameters, max_norm):
    total = clip_grad_norm_(parameters, math.inf)
    clip_grad_by_total_norm_fp32(parameters, max_norm, total)
    return total


def scales_up(parameters, max_norm):
    total = clip_grad_norm_(parameters, math.inf)
    for parameter in parameters:
        parameter.grad *= max_norm / total
    return total


def hangs(parameters, max_norm):
    if dist.get_rank() == 1:
        time.sleep(120)
    return norms.all_reduce_norm(1.0, 2, [dist.group.WORLD])


def is_killed(parameters, max_norm):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return clip_grad_norm_(parameters, max_norm)


class _Patched(Runtime):
    """The runtime, with one of its parts replaced while it gathers."""

    def all_gather(self, *arguments):
        with self.fault():
            return super().all_gather(*arguments)

    def parallel_linear(self, *arguments):
        layer = super().parallel_linear(*arguments)
        forward = layer.forward
        layer.forward = lambda x: self.fault()(forward)(x)
        return layer


class UnsharedAmax(_Patched):
    def fault(self):
        return patch.object(gather, "all_reduce_amax", lambda amax, group: amax)


class AmaxOverWorld(_Patched):
    def fault(self):
        sound = gather.all_reduce_amax
        return patch.object(
            gather, "all_reduce_amax", lambda amax, _: sound(amax, dist.group.WORLD)
        )


class AmaxDropsNaN(_Patched):
    def fault(self):
        def on_floats(amax, group):
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)
            return amax

        return patch.object(gather, "all_reduce_amax", on_floats)


class IgnoresCuts(_Patched):
    def fault(self):
        return patch.object(gather.Split, "cut", lambda *_: [])


class GathersScalePadding(Runtime):
    def all_gather(self, x, spec, mesh, columnwise):
        q = super().all_gather(x, spec, mesh, columnwise)
        scales = q.scales["scale_e8m0"]
        padded = [torch.cat([s, s.new_zeros(-len(s) % 128, s.shape[1])]) for s in scales.chunk(2)]
        scales.copy_(torch.cat(padded)[: len(scales)])
        return q


class KeepsShardPadding(Runtime):
    def all_gather(self, x, spec, mesh, columnwise):
        rows = max(gather.Split.of(x, mesh.get_group()).rows)
        padded = torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))
        return super().all_gather(padded, spec, mesh, columnwise)


class GathersInHighPrecision(Runtime):
    def parallel_linear(self, linear, recipe, mesh, style, quantized_gather):
        return super().parallel_linear(linear, recipe, mesh, style, False)

    def shard(self, model, layers, **options):
        super().shard(model, layers, **options | {"quantized_gather": False})


class GathersStaleWeights(Runtime):
    def shard(self, model, layers, **options):
        super().shard(model, layers, **options)
        first = cache(ShardedWeight.fsdp_pre_all_gather)
        stale = patch.object(ShardedWeight, "fsdp_pre_all_gather", lambda w, mesh: first(w, mesh))
        model.register_forward_pre_hook(lambda *_: stale.start() and None, prepend=True)
        model.register_forward_hook(lambda *_: stale.stop() or None)


class SumsGradients(Runtime):
    def shard(self, model, layers, **options):
        super().shard(model, layers, **options)
        model[0][0].register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,))


class Unties(Runtime):
    def convert(self, model, recipe, skip, quantized_gather):
        model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
        bitproof.convert(model, recipe)
