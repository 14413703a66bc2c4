"""Under any two settings, a quantized and sharded model takes the steps of an unsharded one."""

from sharded_check import judge_row
from sharded_run import MAX_NORM, Run

from bitproof.backends.protocol import SupportsConvert, SupportsShard
from bitproof.parallel import clip_grad_norm_


def test_combination(check, backend, recipe, settings, options, rng):
    seed = int(rng.integers(2**32))

    def shard(model, layers, **given):
        backend.require(SupportsConvert).convert(model, recipe, [], given["quantized_gather"])
        backend.require(SupportsShard).shard(model, layers, **given)

    def clip(parameters, mesh):
        return clip_grad_norm_(parameters, MAX_NORM)

    def run(row):
        return Run(row, backend.device, seed, shard, clip, rows=32)  # a whole MX block

    judge_row(check, backend, options, recipe.name, settings, run, recipe)
