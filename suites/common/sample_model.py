"""A small Llama, a tokenizer and data, made on the spot."""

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
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_NAMES = [*_SIZES.split(), "num_key_value_heads"]
REAL_SHAPES = dict(zip(_NAMES, (49152, 576, 1536, 30, 9, 3), strict=True))
SMALL_SHAPES = dict(zip(_NAMES, (512, 128, 256, 2, 4, 2), strict=True))
EOS = "<|endoftext|>"
_WORDS = "ant bee cat dog eel fox gnu hen ibis jay koi lynx mole newt owl pig".split()  # noqa: SIM905


def rows(seed: int, count: int = 160) -> Iterator[dict[str, str]]:
    """Answers of 1 to 24 words, so that a mean of means differs from the mean."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        start, length = rng.integers(len(_WORDS)), rng.choice([1, 2, 4, 12, 24])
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
    # Any text is bytes, and the words that come often are one token each.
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
    config = transformers.LlamaConfig(
        **shapes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def make_config(
    folder: Path,
    seed: int = 0,
    base_model: str | None = None,
    shapes: dict[str, Any] = SMALL_SHAPES,
) -> Path:
    """The path of a config that trains for over two epochs."""
    transformers.logging.disable_progress_bar()
    if base_model is None:
        make_model(folder / "model", seed, shapes)
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(seed)))
    config = {
        "base_model": base_model or str(folder / "model"),
        "datasets": [{"path": str(folder / "data.jsonl"), "type": "alpaca"}],
        "val_set_size": 16,
        "sequence_len": 192,
        "sample_packing": True,
        "micro_batch_size": 1 if base_model else 2,
        "max_steps": 4 if base_model else 30,
        "learning_rate": 2e-5 if base_model else 2e-3,
        "seed": seed,
        "fp8": True,
        "fp8_enable_fsdp_float8_all_gather": True,
        "torch_compile": True,
        "fsdp_version": 2,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"
