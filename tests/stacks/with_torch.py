"""Training with torch's own parallelism, and with some that is written by hand, on 2 or 4 ranks."""

from functools import partial

import driver
import torch
import torch.distributed as dist
import torch.nn.functional as F
from decoder import LENGTH, WIDTH, Decoder, batch, cross_entropy, mlp
from driver import RANK, WORLD
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

bf16 = partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)


def steps(model, passes, before_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    for step in range(3):
        passes(step)
        before_step()
        optimizer.step()
        optimizer.zero_grad()
    return model.parameters()


class KeepsItsRows(parallel.RowwiseParallel):
    @staticmethod
    def _prepare_output_fn(layouts, use_local, module, y, mesh):
        return y.to_local(grad_placements=[Replicate()]).chunk(2, 1)[mesh.get_local_rank()]


class KeepsItsDgrad(parallel.ColwiseParallel):
    @staticmethod
    def _prepare_input_fn(layouts, wanted, module, inputs, mesh):
        return Unreduced.apply(inputs[0], mesh)


class Unreduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mesh):
        return DTensor.from_local(x, mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx, dx):
        return dx.to_local(), None


def tensor_parallel(plan=None, *, reduces=True):
    """With sequence and loss parallelism. On 4 ranks, under FSDP2."""
    mesh = init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("dp", "tp"))
    column = partial(parallel.ColwiseParallel, input_layouts=Shard(1))
    row = partial(parallel.RowwiseParallel, output_layouts=Shard(1))
    styles = {
        "embed": row(input_layouts=Replicate()),
        "blocks.*.n?": parallel.SequenceParallel(use_local_output=True),
        "blocks.*.attention.[qkv]": column(),
        "blocks.*.attention.o": row(),
        "blocks.*.mlp.0": column(),
        "blocks.*.mlp.2": row(),
        "head": column(output_layouts=Shard(-1), use_local_output=False),
    }
    styles = {name: style for name, style in (styles | (plan or {})).items() if style}
    model = parallel.parallelize_module(Decoder(), mesh["tp"], styles)
    for module in (*model.blocks.values(), model) if WORLD > 2 else ():
        fully_shard(module, mesh=mesh["dp"])

    def passes(step):
        x, y = batch(step, mesh["dp"].get_local_rank())
        with parallel.loss_parallel():
            with bf16():
                logits = model(x)
            cross_entropy(logits, y).backward()

    def reduce():
        for p in model.parameters() if reduces else ():
            p.grad = p.grad.redistribute(placements=p.placements)

    return steps(model, passes, reduce)


def column_and_row(column=parallel.ColwiseParallel):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *mlp())
    plan = {"1": column(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
    return steps(model, lambda _: model(torch.randn(4, 8, WIDTH)).square().mean().backward())


def hybrid_sharded():
    mesh = init_device_mesh("cpu", (2, WORLD // 2), mesh_dim_names=("replicas", "shards"))
    model = Decoder()
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    return steps(
        model, lambda s: cross_entropy(model(batch(s, RANK)[0]), batch(s, RANK)[1]).backward()
    )


def pipeline(schedule, *, tied=False, reduces=True, divisor=1, shift=0):
    """Two stages on each rank, unless the schedule takes one. On 4 ranks there are two replicas."""
    mesh = init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("dp", "pp"))
    own, count = mesh["pp"].get_local_rank(), 2 if schedule == "Schedule1F1B" else 4
    parts, stages, group = nn.ModuleDict(), [], mesh["pp"].get_group()
    for index in range(own, count, 2):
        part = parts[str(index)] = Decoder(count)
        if tied:
            part.head.weight.data.copy_(part.embed.weight.data.mul_(0.1))
        part.blocks = nn.ModuleDict({str(index): part.blocks[str(index)]})
        part.embed, part.head = (
            None if index else part.embed,
            part.head if index == count - 1 else None,
        )
        stages.append(
            pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=group)
        )
    running = getattr(pipelining, schedule)(
        stages if count > 2 else stages[0], 4, lambda *both: cross_entropy(*both) / divisor
    )

    def passes(step):
        x, y = batch(step, mesh["dp"].get_local_rank(), rows=8)
        with bf16():
            running.step(target=y) if own else running.step(x)

    def reduce():
        if tied and reduces:
            dist.all_reduce((parts["1"].head if own else parts["0"].embed).weight.grad, group=group)
        for p in parts.parameters():
            if WORLD > 2 and reduces:
                dist.all_reduce(p.grad.div_(2), group=mesh["dp"].get_group())
            p.grad = p.grad.roll(shift * own, 0)

    return steps(parts, passes, reduce)


def exchange(x):
    return all_to_all_single(torch.empty_like(x), x.contiguous())


class Mixture(nn.Module):
    """Each rank has one expert, and each expert picks its own tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, WORLD, bias=False)
        self.expert = [mlp() for _ in range(WORLD)][RANK]

    def forward(self, x):
        flat = x.flatten(0, 1)
        gate, at = self.router(flat).softmax(-1).T.topk(len(flat) // WORLD)
        y = exchange(self.expert(exchange(flat[at.flatten()]))) * gate.reshape(-1, 1)
        return torch.zeros_like(flat).index_add(0, at.flatten(), y).view_as(x)


def by_hand(*, reduced=lambda name: ".expert." not in name, divided=lambda name: True):
    """Experts on ranks, and a context that is split by an all-to-all of heads."""

    def swap(x, split, join):
        return torch.cat(exchange(torch.stack(x.chunk(WORLD, split))).unbind(), join)

    def attend(*heads):
        whole = (swap(own, 1, 2) for own in heads)
        return swap(F.scaled_dot_product_attention(*whole, is_causal=True), 2, 1)

    model, own = Decoder(), slice(RANK * LENGTH // WORLD, (RANK + 1) * LENGTH // WORLD)
    for block in model.blocks.values():
        block.mlp, block.attention.attend = Mixture(), attend

    def reduce():
        for name, p in model.named_parameters():
            if reduced(name):
                dist.all_reduce(p.grad)
            p.grad /= WORLD if divided(name) else 1

    def passes(step):
        x, y = batch(step)
        cross_entropy(model(x[:, own]), y[:, own]).backward()

    return steps(model, passes, reduce)


one_forward_one_backward = partial(pipeline, "Schedule1F1B")
zero_bubble = partial(pipeline, "ScheduleInterleavedZeroBubble")
RUNS = {
    "tensor": tensor_parallel,
    "partial": partial(tensor_parallel, reduces=False),
    "column-and-row": column_and_row,
    "hybrid": hybrid_sharded,
    "pipeline": one_forward_one_backward,
    "tied": partial(one_forward_one_backward, tied=True),
    "zero-bubble": zero_bubble,
    "by-hand": by_hand,
    "fault-rows": partial(tensor_parallel, {"blocks.*.mlp.2": KeepsItsRows()}),
    "fault-norms": partial(tensor_parallel, {"blocks.*.n?": None}, reduces=False),
    "fault-dgrad": partial(column_and_row, KeepsItsDgrad),
    "fault-divided-twice": partial(zero_bubble, divisor=4),
    "fault-shifted": partial(zero_bubble, shift=1),
    "fault-untied": partial(one_forward_one_backward, tied=True, reduces=False),
    "fault-replicas": partial(one_forward_one_backward, reduces=False),
    "fault-router": partial(by_hand, reduced=lambda name: ".mlp." not in name),
    "fault-averaged-experts": partial(by_hand, reduced=lambda name: True),
    "fault-undivided-experts": partial(by_hand, divided=lambda name: ".expert." not in name),
}

if __name__ == "__main__":
    driver.main(RUNS)
