"""`convert` quantizes each linear layer that it can, and gives a reason for each other."""

import pytest
import torch
from torch import nn

import bitproof


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_every_linear_layer_is_accounted_for():
    patched = nn.Linear(8, 8)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(8, 8),
            "head": nn.Linear(8, 8),
            "attention": nn.MultiheadAttention(8, 2),
            "subclass": Scaled(8, 8),
            "wide": nn.Linear(8, 8).double(),
            "done": bitproof.Linear(8, 8, recipe="block"),
            "patched": patched,
        }
    )
    summary = bitproof.convert(model, "nvfp4", skip=["he*"])
    assert summary.converted == ["plain"]
    reasons = {
        "head": "skip pattern",
        "attention.out_proj": "never calls it",
        "subclass": "Scaled",
        "wide": "float64",
        "done": "already quantized, with block",
        "patched": "replaced",
    }
    assert summary.skipped.keys() == reasons.keys()
    assert all(reasons[name] in why for name, why in summary.skipped.items())
    assert str(summary).startswith("nvfp4: converted 1 of 7")
    assert (type(model["plain"]), type(model["head"])) == (bitproof.Linear, nn.Linear)


def test_identity_ties_and_hooks_survive():
    shared = nn.Linear(8, 8, bias=False)
    embedding = nn.Embedding(8, 8)
    calls = []
    shared.weight = embedding.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(embedding, shared, shared)
    assert bitproof.convert(model, "delayed").converted == ["1"]
    model(torch.arange(8))
    assert model[1] is model[2] is shared
    assert shared.weight is embedding.weight
    assert len(calls) == 2


def test_a_bare_linear_layer_is_converted():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    bitproof.convert(layer, "current")
    assert layer(torch.tensor([448, 1.0625])).tolist() == pytest.approx([448, 1])


def test_a_fast_path_does_not_bypass_the_recipe():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval()
    bitproof.convert(layer, "nvfp4")
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        inferred = layer(x)
    torch.testing.assert_close(inferred, layer(x))


def test_a_pattern_that_matches_nothing_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'lm_haed' matches no linear layer"):
        bitproof.convert(model, "current", skip="lm_haed")
    assert type(model[0]) is nn.Linear
