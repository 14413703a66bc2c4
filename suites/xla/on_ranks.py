"""The functions that run on each rank. Each builds its own strategy from `strategy_class`."""

import os

import torch
from models import RATE, Block, build, loss_of

import bitproof


def start(strategy_class, options, weights):
    strategy = strategy_class(**options)
    strategy.setup_environment()
    model = strategy.setup_module(build(weights))
    optimizer = strategy.setup_optimizer(torch.optim.SGD(model.parameters(), RATE, momentum=0.5))
    return strategy, model, optimizer


def steps(rank, strategy, model, optimizer, batches, max_norm, p=2.0, no_sync=False):
    norms = []
    for step in batches:
        for i, x in enumerate(step):
            with strategy.no_backward_sync(model, no_sync and i + 1 < len(step)):
                loss_of(model, torch.tensor(x[rank]).to(strategy.root_device)).backward()
        norms.append(float(strategy.clip_gradients_norm(model, optimizer, max_norm, p)))
        strategy.optimizer_step(optimizer)
        optimizer.zero_grad()
    return norms


def shards(model):
    return [parameter.detach().cpu().numpy() for parameter in model.parameters()]


def train(rank, strategy_class, options, weights, batches, folder, *step_options):
    from torch_xla import backends

    strategy, model, optimizer = start(strategy_class, options, weights)
    dtypes = set()
    blocks = [m for m in model.modules() if isinstance(m, Block)]
    blocks[0].down.register_forward_hook(lambda *io: dtypes.add(io[2].dtype))
    norms = steps(rank, strategy, model, optimizer, batches, *step_options)
    strategy.save_checkpoint(folder, {"net": model})
    return {
        "norms": norms,
        "elements": sum(shard.size for shard in shards(model)),
        "units": sum(type(m) is type(model) for m in model.modules()),
        "calls": blocks[-1].calls,
        "dtypes": dtypes,
        "matmuls": backends.get_mat_mul_precision(),
        "environment": [name for name in os.environ if name.startswith("XLA_USE_")],
    }


def resume(rank, strategy_class, options, weights, batches, folder):
    """The final shards of an uninterrupted run, and of one resumed after its first step."""
    strategy, model, optimizer = start(strategy_class, options, weights)
    steps(rank, strategy, model, optimizer, batches[:1], 0.5)
    strategy.save_checkpoint(folder, {"net": model, "optimizer": optimizer, "step": 1, "note": "x"})
    steps(rank, strategy, model, optimizer, batches[1:], 0.5)
    zeros = {name: 0 * weight for name, weight in weights.items()}
    strategy, again, optimizer = start(strategy_class, options, zeros)
    state = {"net": again, "optimizer": optimizer, "step": 0}
    try:
        rest = strategy.load_checkpoint(folder, state)
    except KeyError as error:
        return f"KeyError: {error}"
    steps(rank, strategy, again, optimizer, batches[state["step"] :], 0.5)
    return shards(model), shards(again), rest


def cluster(rank, strategy_class):
    strategy = strategy_class()
    strategy.setup_environment()
    mine = torch.tensor([rank + 1.0])
    return {
        "ranks": (strategy.global_rank, strategy.node_rank, strategy.world_size),
        "local_rank": strategy.local_rank,
        "all_gather": strategy.all_gather(mine).tolist(),
        "all_reduce": float(strategy.all_reduce(mine, reduce_op="mean")),
        "broadcast": strategy.broadcast(f"from {rank}", strategy.world_size - 1),
    }


def nonfinite(rank, strategy_class, weights, batches):
    """The error that clipping raises when only the last rank's data holds a NaN, if any."""
    strategy, model, optimizer = start(strategy_class, {}, weights)
    batches[0, 0, -1, 0, 0] = float("nan")
    try:
        steps(rank, strategy, model, optimizer, batches[:1], 1.0)
    except RuntimeError as error:
        return str(error)
    return ""


def early_optimizer(rank, strategy_class):
    strategy = strategy_class()
    model = build()
    strategy.setup_environment()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    strategy.setup_module(model)
    try:
        strategy.setup_optimizer(optimizer)
    except ValueError as error:
        return str(error)
    return ""


def quantized(rank, strategy_class, recipe, w, x):
    """The output of a sharded, converted layer."""
    strategy = strategy_class()
    layer = torch.nn.Linear(w.shape[1], len(w), bias=False)
    strategy.setup_environment()
    layer.weight.data = torch.tensor(w)
    bitproof.convert(layer, recipe)
    y = strategy.setup_module(layer)(torch.tensor(x[rank]).to(strategy.root_device))
    strategy.barrier()
    return y.detach().cpu().numpy()
