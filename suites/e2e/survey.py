"""What a config's model should do under `fp8`, learnt from plain transformers."""

from dataclasses import dataclass

import torch
from torch import nn

from bitproof.train.data.samples import load_tokenizer
from bitproof.train.model import groups, load_model


@dataclass(frozen=True)
class Survey:
    promised: list[str]  # the linear layers that `fp8` covers, and that text reaches
    experts: list[str]  # the 3-D weights that it covers, on a backend that has a grouped layer
    # For each weight that a forward pass gathers, its shape and whether `fp8` covers it.
    gathered: list[tuple[torch.Size, bool]]


def is_expert(name):
    return "experts" in name.split(".")


def survey(config):
    """Text never reaches a vision tower, so its layers are neither multiplied nor gathered."""
    model = load_model(config, load_tokenizer(config), None).eval()
    called = set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    with torch.no_grad():
        model(torch.arange(8)[None], use_cache=False)
    linear = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear)]
    covered = {
        name: layer
        for name, layer in linear[1:-1]
        if type(layer) is nn.Linear
        and not any(size % 16 for size in layer.weight.shape)
        and not {"gate", "router"} & set(name.split("."))
    }
    experts = {
        f"{name}.{key}": weight
        for name, module in model.named_modules()
        for key, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and hasattr(module, "is_transposed")
    }
    grouped = groups(model, config)
    idle = [m for m in model.modules() if type(m).__name__ in grouped and m not in called]
    left = {weight for module in idle for weight in module.parameters()}
    quantized = {layer.weight for layer in covered.values()} | set(experts.values())
    return Survey(
        promised=[name for name, layer in covered.items() if layer in called or is_expert(name)],
        experts=list(experts),
        gathered=[(w.shape, w in quantized) for w in model.parameters() if w not in left],
    )
