"""Grouped layers, the experts of real models on them, and their weights under FSDP2."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from families import FAMILIES, make_family
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from trainings import trainer

import bitproof
from bitproof import simulate
from bitproof.judge.arrays import to_numpy
from bitproof.oracle import BF16, grouped
from bitproof.parallel import shard
from bitproof.parallel.traffic import Traffic
from bitproof.quant import GroupedLinear
from bitproof.recipes import RECIPES
from bitproof.train.output.state import read_summary

ENDS = [5, 5, 48]


def step(layer, x, w, dy):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    y = layer(x, w, torch.tensor(ENDS, dtype=torch.int32))
    y.backward(dy)
    return {"y": y, "dgrad": x.grad, "wgrad": w.grad}


class Operators(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += (func.overloadpacket.__name__,)
        return func(*args, **(kwargs or {}))


def operands():
    return [torch.randn(shape).bfloat16() for shape in ((50, 64), (3, 32, 64), (50, 32))]


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"nvfp4"}))  # that one is stochastic
def test_the_runtime_gives_what_the_oracle_does(recipe):
    x, w, dy = operands()
    got = step(GroupedLinear(3, recipe), x, w, dy)
    want = grouped.GroupedLinear(recipe, 3).step(to_numpy(x), to_numpy(w), ENDS, to_numpy(dy))
    for name, value in want.items():
        assert value.dtype == BF16
        np.testing.assert_allclose(got[name].detach().float(), value.astype(float), 2**-7, 1e-5)


@pytest.mark.parametrize(
    ("gpu", "recipe", "calls"),
    [("h100", "rowwise", 3), ("h100", "current", 1), ("b200", "mxfp8", 3), ("ada", "rowwise", 0)],
)
def test_a_gpu_takes_the_grouped_kernel_where_it_has_one(gpu, recipe, calls):
    x, w, dy = operands()
    want = step(GroupedLinear(3, recipe), x, w, dy)
    with simulate.installed(gpu), Operators() as watcher:
        got = step(GroupedLinear(3, recipe), x, w, dy)
    assert watcher.seen.count("_scaled_grouped_mm") == calls
    torch.testing.assert_close(got, want, rtol=2**-7, atol=0.02)


@pytest.mark.parametrize("ends", [[5, 4, 48], [5, 5, 51], [5, 48], [-1, 5, 48]])
def test_ends_that_make_no_groups_are_refused(ends):
    x, w, _ = operands()
    with pytest.raises(ValueError, match="expected 3 rising ends up to 50"):
        GroupedLinear(3, "current")(x, w, torch.tensor(ends))


def model_of(family):
    model_type, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_converted_experts_compute_what_the_models_own_do(family):
    plain = model_of(family).model.layers[0].mlp.experts
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.2)
    quantized = copy.deepcopy(plain)
    assert bitproof.convert(quantized, "mxfp8").converted == [""]
    x, shares = torch.randn(40, 64), torch.rand(40, 2)
    chosen = torch.randint(3, (40, 2))  # the last expert gets no token
    results = []
    for experts in (plain, quantized):
        y = experts(given := x.clone().requires_grad_(), chosen, shares)
        y.square().sum().backward()
        results.append([y, given.grad, *(p.grad for p in experts.parameters())])
    for want, got in zip(*results, strict=True):
        assert 0.005 < (got - want).norm() / want.norm() < 0.15


def test_convert_accounts_for_every_weight():
    model = model_of("llama4")
    summary = bitproof.convert(model, "current", skip="lm_head")
    assert sum(summary.weights.values()) == model.num_parameters()
    assert summary.skipped["model.layers.0.feed_forward.router"] == "it is a router"
    assert "interface of experts" in summary.left["model.layers.1.feed_forward.experts.down_proj"]
    assert f"{summary.weights['current'] / model.num_parameters():.1%} in current" in str(summary)

    dense = nn.ModuleDict({"gate": nn.Linear(16, 16), "up": nn.Linear(16, 16)})
    assert bitproof.convert(dense, "current").converted == ["gate", "up"]


def _gathers_alike():
    tokens = torch.arange(16)[None] + 16 * dist.get_rank()
    for family, recipe in (("qwen3_moe", "current"), ("gpt_oss", "mxfp8"), ("gpt_oss", "nvfp4")):
        found, moved = [], []
        for quantized_gather in (True, False):
            model = model_of(family)
            bitproof.convert(model, recipe, skip=["lm_head", "*.self_attn.*"])
            shard(model, model._no_split_modules, quantized_gather=quantized_gather)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                with Traffic() as traffic:
                    loss = model(tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
            found.append({key: value.to_local() for key, value in model.state_dict().items()})
            moved.append(sum(transfer.bytes for transfer in traffic.transfers))
        torch.testing.assert_close(*found, rtol=0, atol=0)
        assert moved[0] < 0.85 * moved[1]


def test_experts_gathered_as_codes_train_to_the_same_bits():
    on_ranks(3, _gathers_alike)  # the last rank holds none of the four


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recipe"), [("qwen3_moe", "current"), ("mixtral", "delayed")])
def test_a_model_with_experts_trains_resumes_and_loads(family, recipe, tmp_path):
    gather = {"fp8_enable_fsdp_float8_all_gather": recipe != "delayed"}
    config = make_family(tmp_path, family, recipe=recipe, max_steps=4, save_steps=2, **gather)
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    with trainer(config) as train:
        ended = train(whole, "--num-processes=2")
        assert ended.code == 0, ended.output
        flags = "--num-processes=2", f"--resume-from-checkpoint={whole}/checkpoint-2"
        assert train(resumed, *flags).code == 0
    got, want = (load_file(folder / "model.safetensors") for folder in (resumed, whole))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(whole, output_loading_info=True)
    assert not any(info.values())
    summary = read_summary(whole)
    assert summary.weights[recipe] > 0.9 * sum(p.numel() for p in model.model.layers.parameters())
    assert summary.layers["model.layers.1.mlp.experts.down_proj"].forward
    assert f"% in {recipe}" in ended.output
