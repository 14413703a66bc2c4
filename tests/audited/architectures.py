"""Tiny random models of transformers, each with the kind of batch that it trains on."""

from pathlib import Path

import torch
import transformers
from families import TEXT, VISION, WINDOWED

import bitproof

REAL = "HuggingFaceTB/SmolLM2-135M"
VOCABULARY, LENGTH = TEXT["vocab_size"], 32
PLAIN = {k: own for k, own in TEXT.items() if k not in ("num_key_value_heads", "head_dim")}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
SEQUENCES = {"vocab_size": VOCABULARY, "d_model": 64, "decoder_start_token_id": 0}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "num_key_value_heads": 4}
STAGES = {"hidden_sizes": [32, 64], "depths": [1, 1]}


def causal():
    """The second row is padded."""
    ids, mask = torch.randint(2, VOCABULARY, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.long)
    mask[1, -5:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def masked():
    batch, hidden = causal(), torch.rand(2, LENGTH) < 0.3
    labels = batch["labels"].masked_fill(~hidden, -100)
    return batch | {"input_ids": batch["input_ids"].masked_fill(hidden, 1), "labels": labels}


def translated():
    """Both sides have one length, so cross-attention looks like self-attention."""
    return causal() | {"labels": causal()["input_ids"]}


def pictured():
    return {"pixel_values": torch.randn(8, 3, 16, 16), "labels": torch.randint(2, (8,))}


KINDS = {
    causal: transformers.AutoModelForCausalLM,
    masked: transformers.AutoModelForMaskedLM,
    translated: transformers.AutoModelForSeq2SeqLM,
    pictured: transformers.AutoModelForImageClassification,
}
ARCHITECTURES = {
    "llama": (causal, TEXT),
    "qwen3": (causal, TEXT),
    "gemma2": (causal, WINDOWED),
    "phi3": (causal, TEXT),
    "olmo2": (causal, TEXT),
    "gpt2": (causal, {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    "gpt_neox": (causal, PLAIN),
    "bloom": (causal, {"vocab_size": VOCABULARY, "hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "mixtral": (causal, TEXT | EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": (causal, WINDOWED | EXPERTS | {"num_local_experts": 4}),
    "deepseek_v3": (causal, PLAIN | LATENT | {"num_experts_per_tok": 2}),
    "mamba": (causal, {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1}),
    "bert": (masked, PLAIN),
    "modernbert": (masked, PLAIN | {"pad_token_id": 0, "cls_token_id": 0, "sep_token_id": 0}),
    "t5": (translated, SEQUENCES | {"d_ff": 64, "d_kv": 16, "num_heads": 4, "num_layers": 1}),
    "bart": (translated, SEQUENCES | BART),
    "vit": (pictured, VISION),
    "swin": (
        pictured,
        {"image_size": 16, "patch_size": 2, "embed_dim": 32, "window_size": 4}
        | {"depths": [2], "num_heads": [2]},
    ),
    "resnet": (pictured, STAGES | {"embedding_size": 32}),
    "convnext": (pictured, STAGES | {"num_stages": 2, "patch_size": 2}),
}


def train(architecture, precision, seed):
    """In bf16 the weights are too. In FP8, the linear layers are converted under autocast."""
    torch.manual_seed(seed)
    batch, sizes = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = KINDS[batch].from_config(config).train()
    if precision == "fp8":
        linear = [own for own in model.named_modules() if isinstance(own[1], torch.nn.Linear)]
        bitproof.convert(model, "current", skip=[name for name, _ in linear[-1:]])
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(3):
        given = {n: t.to(model.dtype) if t.is_floating_point() else t for n, t in batch().items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "fp8"):
            loss = model(**given).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def fine_tune(precision):
    """The real SmolLM2-135M, on English text, with float32 weights under autocast."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32).train()
    text = Path(__file__).parents[2].joinpath("LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(REAL)(text, return_tensors="pt").input_ids
    if precision == "fp8":
        bitproof.convert(model, "current", skip=["lm_head"])
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    for batch in ids.split(LENGTH, 1)[:3]:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
