"""A tensor on the wrong device, or with odd memory, gives the right value or an error."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import bitproof
from bitproof.errors import BadInput
from bitproof.parallel.norms import local_norm
from bitproof.quant import gemm
from bitproof.quant.cpu import norms
from bitproof.quant.ops import flatten
from bitproof.quant.quantizers import amax_of, hadamard
from bitproof.recipes import RECIPES, FloatScaling

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@each_recipe
@pytest.mark.parametrize("kind", [bitproof.Linear, bitproof.LayerNormLinear])
def test_a_meta_layer_takes_a_meta_input(kind, recipe):
    layer = kind(40, 24, device="meta", dtype=torch.bfloat16, recipe=recipe)
    x = torch.empty(3, 5, 40, device="meta", dtype=torch.bfloat16, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y.is_meta, y.shape, y.dtype) == (True, (3, 5, 24), torch.bfloat16)
    for tensor in (x, *layer.parameters()):
        assert (tensor.grad.is_meta, tensor.grad.shape) == (True, tensor.shape)


@pytest.mark.parametrize("name", ["weight", "bias", "layer_norm_weight", "layer_norm_bias"])
def test_a_parameter_left_on_meta_is_named(name):
    layer = bitproof.LayerNormLinear(40, 24)
    setattr(layer, name, nn.Parameter(getattr(layer, name).to("meta")))
    with pytest.raises(RuntimeError, match=f"input is on cpu.* {name} is on meta"):
        layer(torch.randn(5, 40))


@pytest.mark.parametrize(("layer", "x"), [("meta", "cpu"), ("cpu", "meta")])
def test_a_layer_refuses_an_input_on_another_device(layer, x):
    with pytest.raises(RuntimeError, match=f"input is on {x}, weight is on {layer}"):
        bitproof.Linear(40, 24, device=layer)(torch.randn(5, 40, device=x))


@pytest.mark.parametrize("role", ["input", "weight", "grad_output"])
def test_a_scaling_state_left_on_meta_is_an_error(role):
    layer = bitproof.Linear(40, 24, recipe="delayed")
    getattr(layer, f"{role}_scaling").to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        layer(torch.randn(5, 40)).sum().backward()


def test_gemm_refuses_any_part_on_meta():
    q, meta = (bitproof.quantize(torch.ones(4, 32, device=d), "nvfp4") for d in ("cpu", "meta"))
    half = replace(q, scales=q.scales | {"amax": meta.scales["amax"]})
    for operands in ((q, meta), (meta, q), (q, half), (q, q, torch.ones(4, device="meta"))):
        with pytest.raises(RuntimeError, match="is on meta"):
            gemm(*operands)


MALFORMED = {
    "missing": lambda scales, name: {n: s for n, s in scales.items() if n != name},
    "extra": lambda scales, name: scales | {"scale_of_another_spec": scales[name]},
    "short": lambda scales, name: scales | {name: scales[name][:-1]},
    "flat": lambda scales, name: scales | {name: scales[name].flatten()},
    "int32": lambda scales, name: scales | {name: scales[name].int() + 2**20},
    "float64": lambda scales, name: scales | {name: scales[name].double()},
}


@each_recipe
@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_scales_are_refused(recipe, fault):
    q = bitproof.quantize(torch.randn(32, 256), recipe)
    for name in q.scales:
        bad = replace(q, scales=MALFORMED[fault](q.scales, name))
        for use in (bad.check, bad.dequantize, lambda bad=bad: gemm(q, bad)):
            with pytest.raises(BadInput, match=name):
                use()


def test_every_method_checks_the_parts_that_it_reads():
    q = bitproof.quantize(torch.randn(32, 32), RECIPES["nvfp4"].weight)
    bad = replace(q, codes=q.codes.int(), scales={n: s.int() for n, s in q.scales.items()})
    for use in (bad.values, bad.block_factors, bad.tensor_factor, bad.transposed):
        with pytest.raises(BadInput, match=r"is torch\.int32"):
            use()
    with pytest.raises(BadInput, match=r"amax must be a torch\.Tensor, not float"):
        replace(q, scales=q.scales | {"amax": 1.0}).dequantize()
    with pytest.raises(BadInput, match="not square"):
        bitproof.quantize(torch.ones(32, 32), "mxfp8").transposed()
    with pytest.raises(BadInput, match=r"one scale, not shape \(2,\)"):
        bitproof.quantize(torch.ones(2), "delayed", scale=torch.ones(2))


class Subclass(torch.Tensor):
    pass


# Each gives a tensor of the same values, whose memory is not laid out as a kernel reads it.
DISGUISES = {
    "negated": lambda x: torch._neg_view(-x),
    "strided": lambda x: torch.stack([x + 1, x], dim=-1)[..., 1],
    "transposed": lambda x: x.t().contiguous().t(),
    "offset": lambda x: torch.cat([x + 1, x])[len(x) :],
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
}
each_disguise = pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)


def bare(x):
    return x.a if isinstance(x, TwoTensor) else x.as_subclass(torch.Tensor)


@each_recipe
@each_disguise
def test_a_disguised_scale_decodes_to_the_same_values(recipe, disguise):
    q = bitproof.quantize(torch.randn(32, 256), recipe)
    for name, scale in q.scales.items():
        odd = replace(q, scales=q.scales | {name: disguise(scale)})
        assert_same(bare(odd.dequantize()), q.dequantize())
        assert_same(bare(gemm(odd, q)), gemm(q, q))


@each_disguise
def test_a_disguised_input_gives_the_same_bits(disguise):
    def results(x):
        quantized = flatten(bitproof.quantize(x, "mxfp8"))
        return [*quantized, bitproof.cast(x, "e4m3"), amax_of(x), hadamard(x)]

    x = torch.randn(32, 256)
    assert_same([bare(result) for result in results(disguise(x))], results(x))


def test_zeros_that_have_no_memory_are_read_as_zeros():
    """Autograd passes such a tensor for a gradient that it knows to be zero."""
    zeros = torch._efficientzerotensor((32, 32))
    assert amax_of(zeros) == 0
    assert local_norm([zeros], 2) == 0
    q = bitproof.quantize(torch.ones(32, 32), "current")
    assert not replace(q, scales={"scale_inv": zeros[:1, :1]}).dequantize().any()


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = torch.randn(32, 256)
    q = bitproof.quantize(x, "block")
    for tensor in (x, q.scales["scale_inv"]):
        tensor.untyped_storage().resize_(0)
    for use in (lambda: bitproof.quantize(x, "block"), q.dequantize):
        with pytest.raises(RuntimeError, match="memory has been freed"):
            use()


@pytest.mark.parametrize("name", ["negated", "strided", "wrapper"])
def test_a_kernel_refuses_what_it_would_misread(name):
    sums = torch.empty(1, 1, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="a CPU kernel cannot read"):
        norms._squares(1, 1, DISGUISES[name](torch.ones(1, 32)), sums)


@pytest.mark.parametrize("tile", [(2**63, 2**63), (2**64, 2**64)])
def test_a_tile_beyond_any_index_covers_the_tensor(tile):
    x = torch.randn(32, 256)
    got, want = (bitproof.quantize(x, spec) for spec in (FloatScaling(tile=tile), FloatScaling()))
    assert_same(got.dequantize(), want.dequantize())
