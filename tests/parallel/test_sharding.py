"""FSDP2 and tensor parallelism on whole models."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bitproof
from bitproof.parallel import clip_grad_norm_, column_parallel, row_parallel, shard
from bitproof.parallel.weights import ShardedWeight


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 96), nn.Linear(96, 64))


def model_of(recipe):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    bitproof.convert(model, recipe)
    return model


def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        model(torch.randn(16, 2, 64) * (1 + dist.get_rank())).float().square().mean().backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    state = model.state_dict().items()
    return {key: getattr(value, "full_tensor", value.clone)() for key, value in state}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def _compiled(recipe, quantized_gather):
    states = []
    for compiled in (True, False):
        model = model_of(recipe)
        for block in model if compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        shard(
            model, Block, param_dtype=torch.bfloat16, quantized_gather=compiled and quantized_gather
        )
        states.append(train(model))
    assert_same(*states)
    return [value.item() for key, value in states[0].items() if key.endswith(".scale")]


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_compiled_layers_take_gathered_codes(recipe):
    on_ranks(2, _compiled, recipe, True)


def test_delayed_scales_are_shared():
    first, second = on_ranks(2, _compiled, "delayed", False)
    assert first == second
    assert len(set(first)) > 6


def _alone():
    for recipe in ("current", "rowwise", "block", "mxfp8", "nvfp4"):
        states = []
        for quantized_gather in (True, False):
            model = model_of(recipe)
            shard(model, Block, quantized_gather=quantized_gather)
            states.append(train(model))
        assert_same(*states)


def test_one_rank_gathers_every_copy_of_a_weight():
    on_ranks(1, _alone)


class Allocations(TorchDispatchMode):
    """Keeps the memory of each result that is not a view of an operand."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {s.data_ptr() for s in storages((args, kwargs))}
        self.storages += [s for s in storages(result) if s.data_ptr() not in given]
        return result


def storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if type(leaf) is torch.Tensor]


def _with_memory_reused():
    sound = ShardedWeight.fsdp_pre_all_gather

    def then_overwritten(weight, mesh):
        with Allocations() as made:
            payloads, metadata = sound(weight, mesh)
        sent = [payload.clone() for payload in payloads]
        for storage in made.storages:
            storage.fill_(0x3C)
        return sent, metadata

    for recipe in ("current", "rowwise", "block", "mxfp8", "nvfp4"):
        states = []
        for hook in (sound, then_overwritten):
            ShardedWeight.fsdp_pre_all_gather = hook
            model = model_of(recipe)
            shard(model, Block, quantized_gather=True)
            states.append(train(model, 1))
        assert_same(*states)


def test_a_gathered_weight_depends_on_the_payloads_alone():
    """On CUDA, the next layer may reuse the memory of a gather's first hook before its second."""
    on_ranks(2, _with_memory_reused)


def _two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    states = []
    for quantized_gather in (True, False):
        model = model_of("nvfp4")
        for up, down in model:
            column_parallel(up, mesh["tp"], quantized_gather=quantized_gather)
            row_parallel(down, mesh["tp"], quantized_gather=quantized_gather)
            for layer in (up, down):
                x, w, _ = layer.recipe.specs
                layer.recipe = bitproof.recipes.Recipe("nearest", x, w, x)
        shard(model, "Block", mesh=mesh["dp"], quantized_gather=quantized_gather)
        states.append(train(model))
    assert_same(*states)


def test_fsdp_with_tensor_parallelism():
    on_ranks(4, _two_dimensions)


def _against_one_process():
    """Small integers survive quantization, so the split layers must equal the plain ones."""
    mesh = init_device_mesh("cpu", (2,))
    plain = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    for parameter in plain.parameters():
        parameter.data.random_(-1, 2)
    split = copy.deepcopy(plain)
    x = torch.randint(-1, 2, (3, 2, 4)).float()
    bitproof.convert(split, "mxfp8")
    column_parallel(split[0], mesh)
    row_parallel(split[1], mesh)
    y, want = split(x.chunk(2)[dist.get_rank()]), plain(x)
    assert_same(y, want.chunk(2)[dist.get_rank()])
    y.sum().backward()
    want.sum().backward()
    for ours, theirs in zip(split.parameters(), plain.parameters(), strict=True):
        assert_same(ours.grad.full_tensor(), theirs.grad)


def test_biases_and_uneven_sequences():
    on_ranks(2, _against_one_process)


def _save(folder):
    model = model_of("block")
    shard(model, Block, quantized_gather=True)
    state = train(model, 1)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    return {key: value.tolist() for key, value in state.items()}


def _load(folder):
    model = model_of("block")
    shard(model, Block, quantized_gather=True)
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    assert {type(value.to_local()) for value in state.values()} == {torch.Tensor}
    return {key: value.tolist() for key, value in train(model, 0).items()}


def test_a_checkpoint_holds_plain_tensors_and_loads_on_other_ranks(tmp_path):
    assert on_ranks(2, _save, tmp_path)[0] == on_ranks(3, _load, tmp_path)[0]


def _accounts():
    model = nn.Sequential(nn.Embedding(64, 64), Block(), Block(), Block(), nn.Linear(64, 64))
    model[4].weight, model[3][0].weight = model[0].weight, model[2][0].weight
    with pytest.raises(ValueError, match="Did you mean 'Block'"):
        shard(model, "Blok")
    with pytest.raises(ValueError, match=r"call bitproof\.convert first"):
        shard(model, quantized_gather=True)
    with pytest.raises(ValueError, match=r"cannot gather 0\.0 as codes: delayed"):
        shard(model_of("delayed"), quantized_gather=True)
    bitproof.convert(model, "current")
    summary = shard(model, Block, quantized_gather=True)
    assert (summary.groups, summary.in_root) == (["1"], ["2", "3"])
    assert (len(summary.quantized), list(summary.unquantized)) == (6, ["4"])
    model(torch.arange(4)).sum().backward()
    assert model[3][0].weight is model[2][0].weight
    model[1].unshard()
    zeros = torch.zeros_like(model[1][0].weight, dtype=torch.float64)
    torch.testing.assert_close(zeros, torch.zeros(model[1][0].weight.shape, dtype=torch.float64))
    model[1][0].register_forward_pre_hook(lambda layer, _: layer.weight.sum())
    with pytest.raises(ValueError, match="a weight that FSDP2 gathered as codes"):
        model(torch.arange(4))


def test_ties_and_refusals_are_named():
    on_ranks(2, _accounts)
