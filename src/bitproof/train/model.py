"""Loads the model, and decides which of its layers run in low precision."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bitproof.errors import BadInput, brief, unknown
from bitproof.quant.experts import is_router
from bitproof.train import freezing
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import MicroBatch
from bitproof.train.data.samples import transformers_class


def load_model(config: Config, tokenizer: Any, weights: Path | None, *, empty: bool = False) -> Any:
    """Loads the model on the host in float32, since bf16 weights would round most updates away.

    `weights` is a folder to load in place of the base model. An `empty` model is allocated but not
    initialized, for a rank that will receive its shards from rank 0.
    """
    source = str(weights or config.base_model)
    torch.manual_seed(config.seed)  # so that new weights are the same on every rank
    try:
        model, missing = _load(config, source, base=not weights, empty=empty)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot load the model {source}: {brief(error)}") from None
    if missing:
        raise BadInput(f"{source} lacks {len(missing)} of the model's weights, as {missing[0]}")
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        raise BadInput(f"{source} asks for a router loss, which bitproof does not add")
    size = len(tokenizer)
    size += -size % 32 if config.resize_token_embeddings_to_32x else 0
    if size > model.get_input_embeddings().num_embeddings:
        from_mean = config.mean_resizing_embeddings and not empty
        model.resize_token_embeddings(size, mean_resizing=from_mean)
    if empty:
        model.to_empty(device="cpu").tie_weights()
    _adopt_special_tokens(model, tokenizer)
    if config.unfrozen_parameters:
        freezing.freeze_all_but(model, config.unfrozen_parameters)
        if config.gradient_checkpointing_kwargs.use_reentrant:
            model.enable_input_require_grads()  # or a recomputed block would get no gradient
    if config.gradient_checkpointing or config.fsdp.activation_checkpointing:
        model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs.model_dump())
    return model


def _load(config: Config, source: str, *, base: bool, empty: bool) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that `source` lacks."""
    trust = {"trust_remote_code": config.trust_remote_code}
    hub = {"revision": config.revision_of_model, **trust}
    described = transformers_class("cls_model_config", config.cls_model_config).from_pretrained(
        source, **hub
    )
    kind = _model_class(config, described)
    options: dict[str, Any] = {"dtype": torch.float32}
    options["attn_implementation"] = config.attn_implementation
    if empty or (base and config.reinit_weights):
        with torch.device("meta" if empty else "cpu"):
            if hasattr(kind, "from_config"):
                return kind.from_config(described, **trust, **options), []
            text_only = described.get_text_config()
            own = described if isinstance(described, kind.config_class) else text_only
            return kind._from_config(own, **options), []
    options["use_kernels"] = False  # or transformers swaps in unpinned code from the hub
    if config.cls_model_config != "AutoConfig":
        options["config"] = described
    if config.model_quantization_config and getattr(described, "quantization_config", None):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, info = kind.from_pretrained(source, output_loading_info=True, **hub, **options)
    if "quantization_config" in options:  # transformers dequantizes to bf16
        model.to(torch.float32)
    return model, sorted(info["missing_keys"])


def _model_class(config: Config, described: Any) -> Any:
    """`unfrozen_parameters` names the weights of a model with a vision tower as axolotl loads it.

    That is with the tower, which `AutoModelForCausalLM` leaves out for some models.
    """
    automatic = config.model_type == "AutoModelForCausalLM"
    has_tower = type(described) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.unfrozen_parameters and automatic and has_tower:
        return transformers.AutoModelForImageTextToText
    return transformers_class("model_type", config.model_type)


def _adopt_special_tokens(model: Any, tokenizer: Any) -> None:
    """Makes the saved model stop at the tokenizer's EOS, and start at its BOS.

    Only `generate` learns the pad token. In the model's config it would become the embedding's
    `padding_idx` on resuming, and that row would stop training.
    """
    eos, bos = tokenizer.eos_token_id, tokenizer.bos_token_id
    for described in (model.config, model.config.get_text_config()):
        if eos not in _listed(getattr(described, "eos_token_id", eos)):
            described.eos_token_id = eos
        if bos is not None and hasattr(described, "bos_token_id"):
            described.bos_token_id = bos
    if generation := getattr(model, "generation_config", None):
        if eos not in (stops := _listed(generation.eos_token_id)):
            generation.eos_token_id = [eos, *stops] if stops else eos
        generation.bos_token_id = generation.bos_token_id if bos is None else bos
        generation.pad_token_id = tokenizer.pad_token_id


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def logits(model: nn.Module, batch: MicroBatch) -> Tensor:
    # With a cache or a 2D mask, transformers ignores restarting positions, and samples leak.
    inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
    return model(**inputs, use_cache=False).logits


def require_every_block(model: Any) -> None:
    """Ranks that skip different blocks would gather each other's weights."""
    for key in ("layerdrop", "decoder_layerdrop"):
        if rate := getattr(model.config.get_text_config(), key, 0):
            raise BadInput(
                f"the model's {key} is {rate}, and several ranks cannot each skip blocks at "
                "random. Set it to 0 in the model's config.json, or train on one rank"
            )


def check_isolation(model: Any) -> None:
    """Refuses a model in which a packed sample's logits depend on the sample before it."""
    embedded: list[Tensor] = []
    ids = torch.arange(8)[None]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])

    def keep(module: nn.Module, args: object, output: Tensor) -> None:
        embedded.append(output.requires_grad_())  # the embedding may be frozen

    with model.get_input_embeddings().register_forward_hook(keep):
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


def linear_layers(model: nn.Module, *, spare_routers: bool = True) -> dict[str, str | None]:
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
        elif spare_routers and (
            {"gate", "router"} & set(name.split(".")) or is_router(name, model)
        ):
            reasons[name] = "it is a router"
        elif type(layer) is not nn.Linear:
            reasons[name] = f"{type(layer).__name__} is not a plain nn.Linear"
        elif any(size % 16 for size in layer.weight.shape):
            reasons[name] = "a dimension is no multiple of 16"
    return reasons
