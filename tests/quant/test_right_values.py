"""The runtime and the oracle give the right value on the input that showed each public bug."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bitproof
from bitproof import oracle
from bitproof.formats import E4M3
from bitproof.judge.arrays import to_numpy
from bitproof.judge.backend import from_backend
from bitproof.quant import gemm, layouts
from bitproof.quant.elements import e8m0_reciprocal
from bitproof.recipes import RECIPES, DelayedScaling, MXScaling, NVFP4Scaling, Recipe


@pytest.fixture(params=["runtime", "oracle"])
def quantize(request):
    def run(x, spec, **options):
        if request.param == "oracle":
            return oracle.quantize(to_numpy(x), spec, **options)
        q = bitproof.quantize(x, spec, **options)
        return from_backend(q, q.spec)

    return run


def test_amax_is_a_magnitude(quantize):
    """NVIDIA/TransformerEngine#534"""
    x = torch.ones(16, 16)
    x[3, 5] = -8
    q = quantize(x, "current")
    assert q.scales["scale_inv"] == np.float32(1) / 56
    assert (q.values()[3, 5], q.dequantize()[3, 5]) == (-448, -8)


def test_tiny_amax_gives_a_finite_scale(quantize):
    """NVIDIA/TransformerEngine#786"""
    x = torch.zeros(16, 16)
    x[0, 0] = 2.0**-122
    q = quantize(x, "current")
    assert 0 < q.scales["scale_inv"] < np.inf
    assert q.dequantize().ravel().tolist() == [2.0**-122] + [0] * 255


def test_e8m0_ends_decode():
    """NVIDIA/TransformerEngine#3262"""
    codes = bitproof.cast(torch.full((3, 32), 2.0), E4M3)
    scales = {"scale_e8m0": torch.tensor([[0], [127], [255]], dtype=torch.uint8)}
    q = bitproof.Quantized(codes, scales, MXScaling(), (3, 32))
    for values in (q.dequantize(), from_backend(q, q.spec).dequantize()):
        np.testing.assert_array_equal(values, np.repeat([[2.0**-126], [2], [np.nan]], 32, axis=1))


def test_e8m0_reciprocal_at_the_ends(quantize):
    """NVIDIA/TransformerEngine#2647"""
    q = quantize(torch.full((1, 32), 2.0**-120), "mxfp8")
    assert q.scales["scale_e8m0"] == 0
    assert (q.values() == 128).all()
    assert (q.dequantize() == 2.0**-120).all()
    reciprocals = e8m0_reciprocal(torch.tensor([0, 254, 255], dtype=torch.uint8))
    np.testing.assert_array_equal(reciprocals, [2.0**127, 2.0**-127, np.nan])


@pytest.mark.parametrize("columnwise", [False, True])
def test_nan_marks_its_block(quantize, columnwise):
    """NVIDIA/TransformerEngine#3550"""
    x = torch.ones(32, 96, dtype=torch.bfloat16)
    x[:, 32:64].fill_diagonal_(torch.nan)
    q = quantize(x.t() if columnwise else x, "mxfp8", columnwise=columnwise)
    assert q.scales["scale_e8m0"].tolist() == [[119, 255, 119]] * 32
    assert np.isnan(q.dequantize()[:, 32:64]).all()
    assert (np.delete(q.dequantize(), np.s_[32:64], axis=1) == 1).all()


def test_one_rounding(quantize):
    """pytorch/ao#904"""
    x = torch.tensor([3.0, 1.015625], dtype=torch.bfloat16)
    assert quantize(x, "current").values().tolist() == [[448, 144]]


def test_one_rounding_and_saturation_survive_compiling():
    @torch.compile(fullgraph=True)
    def compiled(x, large):
        return bitproof.quantize(x, "current").values(), bitproof.cast(large, E4M3)

    x = torch.tensor([3.0, 1.015625], dtype=torch.bfloat16)
    values, codes = compiled(x, torch.tensor([448.0, 465, 1000, -1000]))
    assert values.tolist() == [[448, 144]]
    assert codes.view(torch.float8_e4m3fn).tolist() == [448, 448, 448, -448]


def test_round_up_sees_a_small_excess(quantize):
    """pytorch/ao#4725"""
    x = torch.zeros(1, 32)
    x[0, 0] = (448 + 4 * 2.0**-15) * 2.0**-20
    q = quantize(x, "mxfp8")
    assert (q.scales["scale_e8m0"].item(), q.values()[0, 0]) == (108, 224)


@pytest.mark.parametrize("convention", ["te", "torchao"])
@pytest.mark.parametrize("value", [0.001, 0])
def test_zero_blocks_have_no_nan_scale(quantize, value, convention):
    """NVIDIA/Model-Optimizer#1397"""
    x = torch.zeros(2, 32)
    x[0, 0] = value
    q = quantize(x, NVFP4Scaling(convention=convention))
    assert not np.isin(q.scales["scale_e4m3"], [0x7F, 0xFF]).any()
    assert (q.dequantize().ravel()[1:] == 0).all()


def test_stochastic_rounding_goes_up_too():
    """uxlfoundation/oneDNN#2903"""
    codes = bitproof.cast(torch.full((65536,), 1.03125), E4M3, stochastic=True)
    values = codes.view(torch.float8_e4m3fn).float()
    assert values.unique().tolist() == [1.0, 1.125]
    assert (values == 1.125).float().mean() == pytest.approx(0.25, abs=0.01)


def test_overflow_saturates():
    """pytorch/pytorch#178817"""
    x = torch.tensor([448.0, 465, 1000, -1000])
    for codes in (bitproof.cast(x, E4M3).numpy(), oracle.cast(x.numpy(), E4M3)):
        assert oracle.decode(codes, E4M3).tolist() == [448, 448, 448, -448]


@pytest.mark.parametrize("litter", [0x7F, 0x00])
def test_scale_padding_is_zero(litter):
    """vllm-project/vllm#38148"""
    used = [torch.full((512,), litter, dtype=torch.uint8) for _ in range(256)]
    del used
    x, w = (bitproof.quantize(torch.ones(rows, 64), "nvfp4") for rows in (3, 128))
    swizzled = layouts.swizzle(x.scales["scale_e4m3"])
    assert swizzled.shape == (512,)
    assert swizzled.nonzero().flatten().tolist() == [r * 16 + c for r in range(3) for c in range(4)]
    assert torch.equal(gemm(x, w), torch.full((3, 128), 64.0))


def test_scales_are_transposed_not_reshaped():
    """ROCm/aiter#4506"""
    groups = torch.tensor([[1.0, 2, 4], [8, 16, 32]])
    x = groups.repeat_interleave(128, dim=1)
    q = bitproof.quantize(x, "block")
    transposed = layouts.transpose_scales(q.scales["scale_inv"])
    assert transposed.is_contiguous()
    assert torch.equal(transposed[:, :2], groups.t() / 256)
    assert torch.equal(q.dequantize(), x)
    assert torch.equal(replace(q, scales={"scale_inv": transposed[:, :2].t()}).dequantize(), x)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "delayed"])
def test_an_update_reaches_the_next_step(recipe):
    """NVIDIA-NeMo/Automodel#3606. Delayed scaling would rightly saturate the doubled weight."""
    layer, fresh = (bitproof.Linear(32, 32, bias=False, recipe=recipe) for _ in range(2))
    torch.nn.init.ones_(layer.weight)
    torch.nn.init.constant_(fresh.weight, 2)
    x = torch.ones(32, 32)
    torch.testing.assert_close(layer(x), 32 * x)
    layer.weight.grad = -torch.ones(32, 32)
    torch.optim.SGD(layer.parameters(), lr=1).step()
    torch.testing.assert_close(layer(x), 64 * x)
    assert torch.equal(layer(x), fresh(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_adds_no_history(reentrant):
    """NVIDIA/TransformerEngine#1723"""
    recipe = Recipe("delayed", *[DelayedScaling(history_len=4)] * 3)
    plain, replayed = (bitproof.Linear(32, 32, recipe=recipe) for _ in range(2))
    replayed.load_state_dict(plain.state_dict())
    for amax, history in ((1, [0, 0, 0, 1]), (4, [0, 0, 1, 4]), (16, [0, 1, 4, 16])):
        x = torch.rand(32, 32)
        x[0, 0] = amax
        a, b = x.clone().requires_grad_(), x.clone().requires_grad_()
        ya, yb = plain(a), checkpoint(replayed, b, use_reentrant=reentrant)
        for y in (ya, yb):
            y.square().sum().backward()
        assert replayed.input_scaling.amax_history.tolist() == history
        assert replayed.input_scaling.scale == 448 / amax
        torch.testing.assert_close(
            (yb, b.grad, replayed.weight.grad, replayed.state_dict()),
            (ya, a.grad, plain.weight.grad, plain.state_dict()),
            rtol=0,
            atol=0,
        )
