"""An optimizer of another package takes exactly that package's steps, and EAFT weights the loss."""

import copy
import math

import pytest
import torch
from torch import nn

from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import IGNORED
from bitproof.train.loss import summed_loss
from bitproof.train.optimizer import make_optimizer

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}


def configured(**keys):
    adam = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6, "weight_decay": 0.1}
    return Config(base_model="m", learning_rate=1, **adam, **keys)


def theirs(name, weights, *, embedding):
    if PACKAGES[name] == "bitsandbytes":
        from bitsandbytes.optim import AdamW

        return AdamW(weights, optim_bits=32 if embedding or "32" in name else 8, **SETTINGS)
    from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

    kind = {"8bit": AdamW8bit, "4bit": AdamW4bit, "fp8": AdamWFp8}[name.rpartition("_")[2]]
    return kind(weights, block_size=256, **SETTINGS)


def trained(model, optimizer):
    torch.manual_seed(1)
    for _ in range(3):
        model.weight.grad = torch.randn_like(model.weight)
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
    return model.weight


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("embedding", [False, True])
def test_steps_are_the_packages_own(name, embedding):
    ours = nn.Embedding(64, 128) if embedding else nn.Linear(128, 64, bias=False)
    plain = copy.deepcopy(ours)
    optimizer = make_optimizer(ours, configured(optimizer=name))
    assert torch.equal(ours.weight, plain.weight)
    for group in optimizer.param_groups:
        group["lr"] = SETTINGS["lr"]
    want = trained(plain, theirs(name, [plain.weight], embedding=embedding))
    assert torch.equal(trained(ours, optimizer), want)

    (state,) = optimizer.state[ours.weight].values()
    wide = "32" in name or (embedding and PACKAGES[name] == "bitsandbytes")
    assert (sum(tensor.nbytes for tensor in state.values()) > ours.weight.nbytes) == wide


def test_eaft_weights_a_token_by_the_entropy_of_its_likeliest_predictions():
    logits = torch.tensor([[[0.0, 0.0, -math.log(2)], [9.0, 0.0, 0.0]]], requires_grad=True)
    targets = torch.tensor([[2, IGNORED]])
    loss = summed_loss(logits, targets, configured(use_eaft=True, eaft_k=2, eaft_alpha=2))
    weight = math.log(2) ** 2  # the two likeliest are equally likely
    assert loss.item() == pytest.approx(weight * math.log(5))
    loss.backward()
    assert logits.grad[0, 0].tolist() == pytest.approx([0.4 * weight, 0.4 * weight, -0.8 * weight])
