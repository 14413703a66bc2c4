"""Holds the adapter to the pinned Transformer Engine, as far as that goes with no GPU.

Run it in the CUDA image: pytest contract
"""

import ast
import importlib
import inspect
import re
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import bitproof
from bitproof.backends import Unsupported, transformer_engine
from bitproof.backends.transformer_engine import grouped, layers, recipes, support
from bitproof.backends.transformer_engine.tensors import from_te, to_te
from bitproof.recipes import RECIPES

te, CPU = layers.te, torch.device("cpu")
DECLINED = ["rowwise", "mxfp4"]
OFFERED = [name for name in RECIPES if name not in DECLINED]
SPECS = {
    f"{name}-{role}": support.define(spec)
    for name in OFFERED
    for role, spec in zip(("input", "weight", "grad"), RECIPES[name].specs, strict=True)
}
SHAPE = 160, 416  # no multiple of any padding


def uses():
    """Each name of Transformer Engine in the adapter's source, with its call if it is called."""
    for file in sorted(Path(transformer_engine.__file__).parent.glob("*.py")):
        module = importlib.import_module(f"{transformer_engine.__name__}.{file.stem}")
        tree = ast.parse(file.read_text())
        calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        imported = {
            alias.asname or alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).startswith("transformer_engine")
        }
        for node in ast.walk(tree):
            name = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Name) else ""
            theirs = re.fullmatch(r"[\w.]+", name) and name.partition(".")[0] in imported
            if theirs and ("." in name or node in calls):
                yield pytest.param(module, name, calls.get(node), id=f"{name}:{node.lineno}")


@pytest.mark.parametrize(("module", "name", "call"), list(uses()))
def test_names_exist_and_calls_fit(module, name, call):
    first, *rest = name.split(".")
    found = getattr(module, first)
    for part in rest:
        found = getattr(found, part)
    if call is None:
        return
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    if inspect.isbuiltin(found):  # pybind11 has its signature in the docstring alone
        assert len(re.findall(r"\w+: ", found.__doc__.splitlines()[0])) == len(call.args)
    else:
        inspect.signature(found).bind_partial(*call.args, **keywords)


@pytest.fixture
def no_gpu_needed(monkeypatch):
    """Its constructors ask which GPU is current, and NVFP4's puts the Hadamard matrix there."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(support, "check_gpu", lambda spec: None)


@pytest.mark.parametrize("name", DECLINED)
def test_a_recipe_that_it_lacks_is_declined(name):
    with pytest.raises(Unsupported, match="Transformer Engine"):
        support.define(RECIPES[name].input)


@pytest.mark.parametrize("name", OFFERED)
def test_our_recipes_are_its_defaults(name):
    x, w, dy = map(support.define, RECIPES[name].specs)
    made = recipes.recipe(replace(RECIPES[name], input=x, weight=w, grad_output=dy))
    assert repr(made) == repr(type(made)())


@pytest.mark.usefixtures("no_gpu_needed")
@pytest.mark.parametrize("columnwise", [False, True], ids=["rowwise", "columnwise"])
@pytest.mark.parametrize("spec", [name for name, spec in SPECS.items() if spec.tile[1]])
def test_scale_layouts(spec, columnwise):
    """Buffers of the shapes that its quantizer allocates are read as ours are laid out."""
    spec, side = SPECS[spec], "columnwise" if columnwise else "rowwise"
    quantizer = recipes.quantizer(spec, CPU)
    ours = bitproof.quantize(torch.randn(SHAPE), spec, columnwise=columnwise)
    stored = quantizer.get_columnwise_shape(SHAPE) if columnwise else SHAPE
    scale = ours.scales[spec.scale_names[0]]
    theirs = {
        f"_{side}_data": ours.codes.new_zeros(stored[0], stored[1] * spec.format.bits // 8),
        f"_{side}_scale_inv": scale.new_zeros(quantizer.get_scale_shape(SHAPE, columnwise)),
        f"_amax_{side}": torch.zeros(1),
    }
    read = from_te(SimpleNamespace(**theirs), spec, SHAPE, columnwise)
    read.check()
    assert read.shape == ours.shape
    written = to_te(ours)
    assert tuple(written._rowwise_scale_inv.shape) == tuple(
        quantizer.get_scale_shape(ours.shape, False)
    )
    assert all(
        hasattr(written, name) for name in theirs if "amax" in ours.scales or "amax" not in name
    )


@pytest.mark.parametrize("spec", SPECS)
def test_its_storage_classes_hold_our_tensors(spec):
    ours = bitproof.quantize(torch.randn(SHAPE), SPECS[spec])
    theirs = to_te(ours)
    assert tuple(theirs.size()) == SHAPE
    assert torch.equal(from_te(theirs, ours.spec, SHAPE, False).dequantize(), ours.dequantize())


@pytest.mark.parametrize("spec", ["block-input", "block-weight"])
def test_its_own_code_decodes_our_block_scales(spec):
    """The one dequantizer that it has in Python."""
    ours = bitproof.quantize(torch.randn(SHAPE) * torch.arange(SHAPE[1]), SPECS[spec])
    assert torch.equal(to_te(ours).dequantize(dtype=torch.float32), ours.dequantize())


@pytest.mark.usefixtures("no_gpu_needed")
@pytest.mark.parametrize("name", OFFERED)
def test_its_layers_take_our_parameters(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    x, w, dy = map(support.define, RECIPES[name].specs)
    recipe = replace(RECIPES[name], input=x, weight=w, grad_output=dy)
    linear, norm = torch.nn.Linear(128, 256), torch.nn.LayerNorm(128)
    plain, fused = layers.Linear(linear, recipe), layers.LayerNormLinear(norm, linear, recipe)
    assert set(plain.parameters()) == set(linear.parameters())
    assert set(fused.parameters()) == {*linear.parameters(), *norm.parameters()}
    assert plain.use_bias
    assert not plain.sequence_parallel
    assert callable(plain.init_fp8_metadata)
    assert plain.recipe.delayed() == (name == "delayed")


@pytest.mark.usefixtures("no_gpu_needed")
def test_a_distributed_checkpoint_finds_the_state_of_delayed_scaling(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    layer = layers.Linear(torch.nn.Linear(128, 256), RECIPES["delayed"])
    state = SimpleNamespace(scale=torch.ones(3), amax_history=torch.zeros(16, 3))
    layer.fp8_meta.update(scaling_fwd=state, scaling_bwd=state)  # it would put them on a GPU
    monkeypatch.setattr(layer, "init_fp8_metadata", lambda: None)
    monkeypatch.setattr(layer, "_region", nullcontext)
    saved = get_model_state_dict(torch.nn.Sequential(layer))
    assert {"0.scaling_fwd.scale", "0.scaling_bwd.amax_history"} <= saved.keys()


@pytest.mark.usefixtures("no_gpu_needed")
def test_its_grouped_layer_takes_a_weight_for_each_expert(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(support, "use_device_of", lambda weight: None)
    x, w, dy = map(support.define, RECIPES["mxfp8"].specs)
    recipe = replace(RECIPES["mxfp8"], input=x, weight=w, grad_output=dy)
    (inner,) = grouped.GroupedLinear(torch.empty(2, 256, 128), recipe).inner
    shapes = {name: tuple(p.shape) for name, p in inner.named_parameters()}
    assert shapes == {"weight0": (256, 128), "weight1": (256, 128)}
    assert list(inspect.signature(inner.forward).parameters)[:2] == ["inp", "m_splits"]


@pytest.mark.parametrize("keyword", ["parallel_mode", "sequence_parallel", "tp_group"])
def test_its_linear_takes_sequence_parallelism(keyword):
    assert keyword in inspect.signature(te.Linear).parameters


@pytest.mark.parametrize(
    ("capability", "recipes_offered"),
    [
        ((8, 0), ""),
        ((8, 9), "delayed current"),
        ((9, 0), "delayed current block"),
        ((10, 0), "delayed current block mxfp8 nvfp4"),
    ],
)
def test_availability_comes_from_its_probes(capability, recipes_offered, monkeypatch):
    probes = importlib.import_module("transformer_engine.pytorch.quantization")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for module in (te, probes):
        monkeypatch.setattr(module, "get_device_compute_capability", lambda: capability)
    for name in vars(probes):
        if re.fullmatch(r"_[A-Z0-9_]+_SUPPORT", name):  # it keeps each probe's first answer
            monkeypatch.setattr(probes, name, None)
    offered = []
    for name in OFFERED:
        try:
            support.check_gpu(RECIPES[name].input)
            offered.append(name)
        except Unsupported as reason:
            assert "capability" in str(reason)  # noqa: PT017
    assert offered == recipes_offered.split()
