"""Training scripts for two ranks. Each is sound, unless `fault` is set."""

import torch
import torch.distributed as dist
from parts import Fp8Linear, batches, encode, loss_of, main, mlp, train
from split import Moved
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

GATHERED = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)


def shard(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


def frozen_weight_is_wrapped(fault):
    model = mlp()
    model[0].requires_grad_(False)
    convert_to_float8_training(model, config=GATHERED)
    model[0].weight = nn.Parameter(model[0].weight.data, requires_grad=fault)
    train(shard(model), SGD(model.parameters(), 0.1), seed=dist.get_rank())


def compiled_on_gathered_codes(fault):
    """The graph takes torchao's codes as its weights, and decodes one input by a wrong scale."""

    class Doubling(Float8Linear):
        def forward(self, x):
            return super().forward(2 * x if fault else x)

    torch._dynamo.reset()
    model = nn.Sequential(convert_to_float8_training(mlp(), config=GATHERED))
    model[0][2].__class__ = Doubling
    model[0] = torch.compile(model[0], backend="aot_eager")
    fully_shard(model)
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank())


def compiled_with_a_collective(quantized):
    """Such a graph cannot be run again, so nothing would show a wrong scale in it."""

    class Mixing(nn.Module):
        def forward(self, x):
            return x + all_reduce(x.detach(), "sum", dist.group.WORLD)

    torch._dynamo.reset()
    layers = mlp()
    if quantized:
        convert_to_float8_training(layers, config=Float8LinearConfig(emulate=True))
    model = nn.Sequential(torch.compile(nn.Sequential(Mixing(), layers), backend="aot_eager"))
    fully_shard(model)
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank())


def compiled_and_split(quantized):
    """The same for a graph that takes DTensors."""
    torch._dynamo.reset()
    model = mlp()
    if quantized:
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    run = torch.compile(model, backend="aot_eager")
    train(run, SGD(model.parameters(), 0.1, foreach=False))


def replicas_are_not_reduced(fault):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = shard(mlp(), mesh=mesh["shard"] if fault else mesh)
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank())


def one_element_is_not_reduced(fault):
    alone = dist.new_subgroups(1)[0]
    weight = nn.Parameter(torch.zeros(1))
    optimizer = SGD([weight], 1)
    (weight * (1 + 2 * dist.get_rank())).sum().backward()
    dist.all_reduce(weight.grad, group=alone if fault else None)
    weight.grad /= 1 if fault else 2
    optimizer.step()


def averaged_twice(fault):
    model = DistributedDataParallel(mlp())

    def average():
        for p in model.parameters() if fault else ():
            p.grad /= dist.get_world_size()

    train(model, AdamW(model.parameters()), seed=dist.get_rank(), before_step=average)


def clipped_by_a_local_norm(fault):
    model = shard(mlp(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def clip():
        grads = [p.grad.to_local() for p in model.parameters()]
        power = sum(grad.square().sum() for grad in grads)
        if not fault:
            dist.all_reduce(power)
        for grad in grads:
            grad *= 0.01 / power.sqrt()

    train(model, AdamW(model.parameters()), seed=dist.get_rank(), before_step=clip)


def last_pass_is_not_synchronized(fault):
    model = DistributedDataParallel(mlp())
    optimizer = AdamW(model.parameters())
    for step in range(3):
        for i, batch in enumerate(batches(2, 2 * step + dist.get_rank())):
            model.require_backward_grad_sync = i == (0 if fault else 1)
            (loss_of(model, batch) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def replicas_start_apart(fault):
    model = mlp(seed=dist.get_rank() * fault)

    def add_up():
        for p in model.parameters():
            dist.all_reduce(p.grad)

    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank(), before_step=add_up)


def learning_rates_differ(fault):
    model = DistributedDataParallel(mlp())
    train(model, SGD(model.parameters(), 0.1 + fault * dist.get_rank()), seed=dist.get_rank())


def optimizer_is_built_before_sharding(fault):
    model = mlp()
    early = AdamW(model.parameters())
    shard(model)
    train(model, early if fault else AdamW(model.parameters()), seed=dist.get_rank())


def all_reduce_stays_off(fault):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = shard(mlp(), mesh=mesh)
    model[0].set_requires_all_reduce(not fault)
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank())


def _reduce(parameters):
    for p in parameters:
        dist.all_reduce(p.grad)


def unreduced_beside_an_all_to_all(fault):
    model = mlp()
    dist.all_to_all_single(torch.empty(2), torch.zeros(2))

    def before_step():
        dist.all_to_all_single(torch.empty(2), torch.zeros(2))
        _reduce(() if fault else model.parameters())

    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank(), before_step=before_step)


def unreduced_beside_a_class_named_local_sgd(fault):
    model = mlp()
    model.helper = type("LocalSGD", (), {})()
    reduce = None if fault else lambda: _reduce(model.parameters())
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank(), before_step=reduce)


def replicas_are_seeded_apart(fault):
    model = mlp(seed=dist.get_rank() * fault)
    reduce = None if fault else lambda: _reduce(model.parameters())
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank(), before_step=reduce)


def broadcast_in_place_of_an_average(fault):
    """Without the fault, this is local SGD."""
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for round_ in range(2):
        train(model, optimizer, 2, 2 * round_ + dist.get_rank())
        for p in model.parameters():
            dist.broadcast(p.data, 0) if fault else dist.all_reduce(p.data.div_(2))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_to_all_single(y := torch.empty_like(x), x.contiguous())
        return y

    @staticmethod
    def backward(ctx, dy):
        return _Exchange.forward(ctx, dy.contiguous())


def router_beside_experts_is_not_reduced(fault):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.router = nn.Linear(32, 32, bias=False)
            torch.manual_seed(1 + dist.get_rank())
            self.expert = nn.Linear(32, 32, bias=False)

        def forward(self, x):
            gate = self.router(x).sigmoid()
            return gate * _Exchange.apply(self.expert(_Exchange.apply(x * gate)))

    model = Mixture()
    reduce = None if fault else lambda: _reduce(model.router.parameters())
    train(model, SGD(model.parameters(), 0.1), seed=dist.get_rank(), before_step=reduce)


def _gather(x):
    dist.all_gather_single(whole := x.new_empty(2 * len(x), x.shape[1]), x.contiguous())
    return whole


def _scatter(x):
    dist.all_reduce(x := x.clone())
    return x.chunk(2)[dist.get_rank()].clone()


def norm_between_split_layers_is_not_reduced(fault):
    """Sequence parallelism by hand. The norm starts as ones, as a part of a split layer might."""

    class Split(nn.Sequential):
        def forward(self, x):
            y = super().forward(Moved.apply(x, _gather, _scatter))
            return Moved.apply(y, _scatter, _gather)

    torch.manual_seed(dist.get_rank())
    first, last = (Split(nn.Linear(32, 16), nn.Linear(16, 32, bias=False)) for _ in range(2))
    model = nn.Sequential(first, nn.RMSNorm(32), last, nn.Linear(32, 32))
    for shared in model[3].parameters():
        dist.broadcast(shared.data, 0)
    reduced = [*model[3].parameters(), *([] if fault else model[1].parameters())]
    optimizer = SGD(model.parameters(), 0.1)
    train(model, optimizer, seed=dist.get_rank(), before_step=lambda: _reduce(reduced))


def wrong_scale_in_a_layer_that_shares_its_amax(fault):
    class Shared(Fp8Linear):
        def weight_codes(self):
            dist.all_reduce(amax := self.weight.detach().abs().max(), dist.ReduceOp.MAX)
            codes, scale = encode(self.weight.detach(), scale=448 / amax)
            return codes, scale / (1 + fault)

    model = shard(mlp(Shared))
    train(model, AdamW(model.parameters()), seed=dist.get_rank())


def replica_beside_split_layers_drifts(fault):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    rates = 0.1 + fault * dist.get_rank(), 0.1
    parts = zip((model[:1], model[1:]), rates, strict=True)
    train(model, SGD([{"params": part.parameters(), "lr": lr} for part, lr in parts]))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(globals())
    dist.destroy_process_group()
