"""What each rank does. The strategy comes as its class, with the options to build it from."""

import os

import torch
from models import RATE, Block, build, loss_of

import bitproof


def start(strategy, options, weights):
    made = strategy(**options)
    made.setup_environment()
    model = made.setup_module(build(weights))
    return (
        made,
        model,
        made.setup_optimizer(torch.optim.SGD(model.parameters(), RATE, momentum=0.5)),
    )


def steps(rank, made, model, optimizer, batches, max_norm, p=2.0, no_sync=False):
    norms = []
    for step in batches:
        for i, x in enumerate(step):
            with made.no_backward_sync(model, no_sync and i + 1 < len(step)):
                loss_of(model, torch.tensor(x[rank]).to(made.root_device)).backward()
        norms.append(float(made.clip_gradients_norm(model, optimizer, max_norm, p)))
        made.optimizer_step(optimizer)
        optimizer.zero_grad()
    return norms


def shards(model):
    return [parameter.detach().cpu().numpy() for parameter in model.parameters()]


def train(rank, strategy, options, weights, batches, folder, *how):
    made, model, optimizer = start(strategy, options, weights)
    dtypes, blocks = set(), [m for m in model.modules() if isinstance(m, Block)]
    blocks[0].down.register_forward_hook(lambda *io: dtypes.add(io[2].dtype))
    norms = steps(rank, made, model, optimizer, batches, *how)
    made.save_checkpoint(folder, {"net": model})
    return {
        "norms": norms,
        "elements": sum(shard.size for shard in shards(model)),
        "units": sum(type(m) is type(model) for m in model.modules()),
        "calls": blocks[-1].calls,
        "dtypes": dtypes,
        "environment": [name for name in os.environ if name.startswith("XLA_USE_")],
    }


def resume(rank, strategy, options, weights, batches, folder):
    """The shards at the end of an unbroken run, and of one that goes on from its first step."""
    made, model, optimizer = start(strategy, options, weights)
    steps(rank, made, model, optimizer, batches[:1], 0.5)
    made.save_checkpoint(folder, {"net": model, "optimizer": optimizer, "step": 1, "note": "x"})
    steps(rank, made, model, optimizer, batches[1:], 0.5)
    made, again, optimizer = start(strategy, options, {k: 0 * v for k, v in weights.items()})
    state = {"net": again, "optimizer": optimizer, "step": 0}
    try:
        rest = made.load_checkpoint(folder, state)
    except KeyError as error:
        return f"KeyError: {error}"
    steps(rank, made, again, optimizer, batches[state["step"] :], 0.5)
    return shards(model), shards(again), rest


def cluster(rank, strategy):
    made = strategy()
    made.setup_environment()
    mine = torch.tensor([rank + 1.0])
    return {
        "ranks": (made.global_rank, made.local_rank, made.node_rank, made.world_size),
        "all_gather": made.all_gather(mine).tolist(),
        "all_reduce": float(made.all_reduce(mine, reduce_op="mean")),
        "broadcast": made.broadcast(f"from {rank}", made.world_size - 1),
    }


def nonfinite(rank, strategy, weights, batches):
    """Whether the error is raised, when only the last rank's data holds a NaN."""
    made, model, optimizer = start(strategy, {}, weights)
    batches[0, 0, -1, 0, 0] = float("nan")
    try:
        steps(rank, made, model, optimizer, batches[:1], 1.0)
    except RuntimeError as error:
        return str(error)
    return ""


def early_optimizer(rank, strategy):
    made, model = strategy(), build()
    made.setup_environment()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    made.setup_module(model)
    try:
        made.setup_optimizer(optimizer)
    except ValueError as error:
        return str(error)
    return ""


def quantized(rank, strategy, recipe, w, x):
    """The output of a sharded, converted layer."""
    made, layer = strategy(), torch.nn.Linear(w.shape[1], len(w), bias=False)
    made.setup_environment()
    layer.weight.data = torch.tensor(w)
    bitproof.convert(layer, recipe)
    y = made.setup_module(layer)(torch.tensor(x[rank]).to(made.root_device))
    made.barrier()
    return y.detach().cpu().numpy()
