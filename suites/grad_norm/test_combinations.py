"""Under any two settings of FSDP2, a step has the norm and the update of an unsharded one."""

from functools import partial

from layouts import Grads
from sharded_check import judge_row
from sharded_run import MAX_NORM, Run

from bitproof import parallel


def test_combination(check, backend, clipper, settings, options, rng):
    seed = int(rng.integers(2**32))

    def clip(row, parameters, mesh):
        grads = Grads(options.device, None, parameters, offloaded="offload" in row)
        grads.fsdp_group = mesh.get_group(mesh.ndim - 1)
        return clipper(grads, MAX_NORM)

    def run(row):
        # Shards this small can be summed in float32. Long sums are left to `many_elements`.
        return Run(row, backend.device, seed, parallel.shard, partial(clip, row), rows=4)

    judge_row(check, backend, options, clipper.form, settings, run)
