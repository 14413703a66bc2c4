"""Under any two settings, a quantized and sharded model takes the steps of an unsharded one."""

from contextlib import nullcontext

from sharded_check import judge_row
from sharded_run import MAX_NORM, Run, Stack
from wire import Float8AsBytes

from bitproof.backends.protocol import SupportsConvert, SupportsParallelLinear, SupportsShard
from bitproof.parallel import clip_grad_norm_


def test_combination(check, backend, recipe, settings, options, rng):
    seed = int(rng.integers(2**32))

    def convert(model, quantized_gather):
        backend.require(SupportsConvert).convert(model, recipe, [], quantized_gather)

    def split(layer, *how):
        return backend.require(SupportsParallelLinear).parallel_linear(layer, recipe, *how)

    def clip(parameters, _):
        return clip_grad_norm_(parameters, MAX_NORM)

    def run(row):
        stack = Stack(backend.require(SupportsShard).shard, clip, split, convert)
        with Float8AsBytes() if {"gather", "tp"} <= set(row) else nullcontext():
            return Run(row, backend.device, seed, stack, rows=32)  # a whole MX block

    judge_row(check, backend, options, recipe.name, settings, run, recipe)
