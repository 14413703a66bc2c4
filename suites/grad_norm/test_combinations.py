"""Under any two settings of FSDP2, a step has the norm and the update of an unsharded one."""

from layouts import Grads
from sharded_check import judge_row
from sharded_run import MAX_NORM, Run, Stack
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bitproof import parallel


def split(layer, mesh, style, _):
    if style == "column":
        return parallelize_module(layer, mesh, ColwiseParallel(input_layouts=Shard(0)))
    return parallelize_module(layer, mesh, RowwiseParallel(output_layouts=Shard(0)))


def test_combination(check, backend, clipper, settings, options, rng):
    seed = int(rng.integers(2**32))

    def clip(parameters, run):
        grads = Grads(options.device, None, parameters, offloaded="offload" in run.row)
        grads.fsdp_group = run.mesh.get_group(run.mesh.ndim - 1)
        grads.tp_group = run.tp_mesh and run.tp_mesh.get_group()
        return clipper(grads, MAX_NORM)

    def run(row):
        # Shards this small can be summed in float32. Long sums are left to `many_elements`.
        return Run(row, backend.device, seed, Stack(parallel.shard, clip, split), rows=4)

    judge_row(check, backend, options, clipper.form, settings, run)
