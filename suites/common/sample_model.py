"""Generates a small model, a tokenizer, data and a config, so that training needs no download."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
REAL_SHAPES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
SMALL_SHAPES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MOE_SHAPES = SMALL_SHAPES | {
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
EOS = "<|endoftext|>"
_WORDS = "ant bee cat dog eel fox gnu hen ibis jay koi lynx mole newt owl pig".split()  # noqa: SIM905


def rows(seed: int, count: int = 160) -> Iterator[dict[str, str]]:
    """Alpaca rows. Answers have 1 to 24 words, so a mean of batch means is not the true mean."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        start = rng.integers(len(_WORDS))
        length = rng.choice([1, 2, 4, 12, 24])
        words = [_WORDS[(start + i) % len(_WORDS)] for i in range(length)]
        yield {
            "instruction": f"List {length} animals in order.",
            "input": f"Start at {words[0]}." if rng.random() < 0.5 else "",
            "output": " ".join(words),
        }


def make_model(folder: Path, seed: int, shapes: dict[str, Any]) -> None:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    # Byte-level BPE can encode any text. Trained on the prompts, it has one token for each word.
    common = "Below is an instruction that describes a task, paired with an input that provides"
    common += " further context. Write a response that appropriately completes the request."
    texts = [" ".join([common, "### Instruction Input Response", *r.values()]) for r in rows(0)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(texts, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=EOS).save_pretrained(
        folder
    )
    family = transformers.Qwen3MoeConfig if "num_experts" in shapes else transformers.LlamaConfig
    config = family(**shapes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def make_config(
    folder: Path,
    seed: int = 0,
    base_model: str | None = None,
    shapes: dict[str, Any] = SMALL_SHAPES,
    *,
    quick: bool = False,
) -> Path:
    """Writes a config and its data, and returns its path. The small model trains over 2 epochs."""
    transformers.logging.disable_progress_bar()
    if base_model is None:
        make_model(folder / "model", seed, shapes)
    data = rows(seed, 64 if quick else 160)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
    config = {
        "base_model": base_model or str(folder / "model"),
        "datasets": [{"path": str(folder / "data.jsonl"), "type": "alpaca"}],
        "val_set_size": 16,
        "sequence_len": 192,
        "sample_packing": True,
        "micro_batch_size": 1 if base_model or quick else 2,
        "max_steps": 4 if base_model else 20 if quick else 30,
        "learning_rate": 2e-5 if base_model else 2e-3,
        "seed": seed,
        "fp8": True,
        "fp8_enable_fsdp_float8_all_gather": True,
        "torch_compile": True,
        "fsdp_version": 2,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"
