"""Loads the model, and decides which of its layers run in low precision."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bitproof.errors import BadInput, brief, unknown
from bitproof.train.batches import MicroBatch
from bitproof.train.config import Config
from bitproof.train.samples import transformers_class


def load_model(config: Config, tokenizer: Any, weights: Path | None, *, empty: bool = False) -> Any:
    """Loads the model on the host in float32, since bf16 weights would round most updates away.

    `weights` is a folder to load in place of the base model. An `empty` model is allocated but not
    initialized, for a rank that will receive its shards from rank 0.
    """
    source = str(weights or config.base_model)
    kind = transformers_class("model_type", config.model_type)
    hub = {"revision": config.revision_of_model, "trust_remote_code": config.trust_remote_code}
    options: dict[str, Any] = {"dtype": torch.float32}
    options["attn_implementation"] = config.attn_implementation
    torch.manual_seed(config.seed)  # so that added embeddings are the same on every rank
    try:
        if empty:
            described = transformers.AutoConfig.from_pretrained(source, **hub)
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    described, trust_remote_code=config.trust_remote_code, **options
                )
            missing = []
        else:
            options["use_kernels"] = False  # or transformers swaps in unpinned code from the hub
            model, info = kind.from_pretrained(source, output_loading_info=True, **hub, **options)
            missing = sorted(info["missing_keys"])
    except Exception as error:
        raise BadInput(f"cannot load the model {source}: {brief(error)}") from None
    if missing:
        raise BadInput(f"{source} lacks {len(missing)} of the model's weights, as {missing[0]}")
    if getattr(model.config, "output_router_logits", False):
        raise BadInput(f"{source} asks for a router loss, which bitproof does not add")
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=not empty)
    if empty:
        model.to_empty(device="cpu").tie_weights()
    if config.gradient_checkpointing or config.fsdp.activation_checkpointing:
        model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs.model_dump())
    return model


def logits(model: nn.Module, batch: MicroBatch) -> Tensor:
    # With a cache or a 2D mask, transformers ignores restarting positions, and samples leak.
    inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
    return model(**inputs, use_cache=False).logits


def check_isolation(model: Any) -> None:
    """Refuses a model in which a packed sample's logits depend on the sample before it."""
    embedded: list[Tensor] = []
    ids = torch.arange(8)[None]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    keep = model.get_input_embeddings().register_forward_hook(lambda *io: embedded.append(io[2]))
    with keep:
        second = logits(model.eval(), MicroBatch(ids, positions, ids))[:, 3:]
    if torch.autograd.grad(second.square().sum(), embedded[0])[0][:, :3].any():
        raise BadInput(
            f"sample_packing: in {type(model).__name__}, a packed sample sees those before it"
        )


def blocks(model: Any, config: Config) -> dict[str, nn.Module]:
    """The modules that are compiled, and that FSDP2 gathers one at a time."""
    names = [n.strip() for s in config.fsdp.transformer_layer_cls_to_wrap for n in s.split(",")]
    classes = sorted({type(module).__name__ for module in model.modules()})
    for name in set(names) - set(classes):
        problem = unknown("class", name, classes)
        raise BadInput(f"fsdp_config.transformer_layer_cls_to_wrap: {problem}")
    names = names or model._no_split_modules or []
    return {name: m for name, m in model.named_modules() if type(m).__name__ in names}


def groups(model: Any, config: Config) -> list[str]:
    """The classes of the modules that get an FSDP2 group of their own."""
    chosen = blocks(model, config) if config.fsdp.auto_wrap_policy != "NO_WRAP" else {}
    if config.fsdp.auto_wrap_policy == "SIZE_BASED_WRAP":
        chosen = {
            name: module
            for name, module in model.named_modules()
            if sum(p.numel() for p in module.parameters()) >= config.fsdp.min_num_params
            and name
            and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        }
    return sorted({type(module).__name__ for module in chosen.values()})


def linear_layers(model: nn.Module) -> dict[str, str | None]:
    """For each linear layer, why it stays in high precision, or None. The rule is axolotl's."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    }
    reasons: dict[str, str | None] = {}
    for i, (name, layer) in enumerate(layers.items()):
        reasons[name] = None
        if i in (0, len(layers) - 1):
            reasons[name] = f"it is the {'last' if i else 'first'} linear layer"
        elif type(layer) is not nn.Linear:
            reasons[name] = f"{type(layer).__name__} is not a plain nn.Linear"
        elif any(size % 16 for size in layer.weight.shape):
            reasons[name] = "a dimension is no multiple of 16"
    return reasons
