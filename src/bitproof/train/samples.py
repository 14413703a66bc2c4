"""Loads the tokenizer, and tokenizes the data sets. This runs once, before any rank starts."""

import hashlib
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from bitproof.errors import BadInput, brief
from bitproof.train import templates
from bitproof.train.config import Config, Dataset
from bitproof.train.prompts import Prompter, Tokens
from bitproof.train.sources import read_rows

MAX_BAD_ROWS = 10


@dataclass(frozen=True)
class Samples:
    """Sample i is tokens[starts[i] : starts[i] + lengths[i]]."""

    tokens: NDArray[np.int32]
    labelled: NDArray[np.bool_]  # never a sample's first token, which nothing predicts
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.starts)

    def span(self, i: int) -> slice:
        return slice(self.starts[i], self.starts[i] + self.lengths[i])

    def take(self, which: slice | NDArray[np.int64]) -> "Samples":
        return Samples(self.tokens, self.labelled, self.starts[which], self.lengths[which])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for part in (self.tokens, self.labelled, self.starts, self.lengths):
            digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Data:
    tokenizer: Any
    train: Samples
    validation: Samples
    dropped: dict[str, int]  # the number of rows dropped for each reason
    report: list[str]


def prepare(config: Config) -> Data:
    tokenizer = load_tokenizer(config)
    reader = _Reader(config, tokenizer)
    train = reader.read(config.datasets)
    if len(config.datasets) > 1 and config.shuffle_merged_datasets:
        train = train.take(np.random.default_rng(config.seed).permutation(len(train)))
    size = config.val_set_size
    held = int(size) if size >= 1 else math.ceil(round(size * len(train), 9))
    kept = max(len(train) - held, 0)
    validation = train.take(slice(kept, None))
    if config.test_datasets:
        validation = reader.read(config.test_datasets)
    report = [f"data: {kept} samples to train on, {len(validation)} to validate on"]
    for why, places in reader.dropped.items():
        report.append(f"  dropped {len(places)} {why}, first {places[0]}")
    report += [f"  {count} {what}" for what, count in reader.notes.items()]
    if not kept:
        raise BadInput("\n".join(["no sample is left to train on", *report]))
    dropped = {why: len(places) for why, places in reader.dropped.items()}
    return Data(tokenizer, train.take(slice(kept)), validation, dropped, report)


def transformers_class(key: str, name: str) -> Any:
    if not hasattr(found := getattr(transformers, name, None), "from_pretrained"):
        raise BadInput(f"{key}: transformers has no class {name}")
    return found


def load_tokenizer(config: Config) -> Any:
    source = config.tokenizer_config or config.base_model
    kind = transformers_class("tokenizer_type", config.tokenizer_type)
    revision = None if config.tokenizer_config else config.revision_of_model
    try:
        tokenizer = kind.from_pretrained(
            source, revision=revision, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:
        raise BadInput(f"cannot load the tokenizer of {source}: {brief(error)}") from None
    special = config.special_tokens.model_dump(exclude_none=True)
    tokenizer.add_tokens(special.pop("additional_special_tokens"), special_tokens=True)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(config.tokens)
    if tokenizer.eos_token is None:
        raise BadInput(f"the tokenizer of {source} has no EOS: set special_tokens.eos_token")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if chats := [data for data in config.datasets if data.type == "chat_template"]:
        try:  # so that the saved model is prompted as it was trained
            tokenizer.chat_template = templates.choose(config, chats[0], tokenizer.chat_template)
        except BadInput as error:
            raise BadInput(f"chat_template: {error}") from None
    return tokenizer


class _Reader:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.dropped: dict[str, list[str]] = defaultdict(list)
        self.notes: Counter[str] = Counter()

    def read(self, datasets: list[Dataset]) -> Samples:
        tokens = array("i")
        labelled = array("b")
        lengths = array("q")
        for data in datasets:
            for ids, labels in self._samples(data):
                tokens.extend(ids)
                labelled.extend([False, *labels[1:]])
                lengths.append(len(ids))
        sizes = np.asarray(lengths)
        return Samples(
            np.asarray(tokens), np.asarray(labelled, bool), sizes.cumsum() - sizes, sizes
        )

    def _samples(self, data: Dataset) -> Iterator[Tokens]:
        prompter = Prompter(self.config, data, self.tokenizer, self.notes)
        bad = []
        try:
            for place, row in read_rows(data, prompter.columns):
                try:
                    yield from self._fit(place, prompter(row), data)
                except BadInput as error:
                    bad.append(f"{place}: {error}")
                if len(bad) == MAX_BAD_ROWS:
                    break
        except BadInput as error:  # the rest of the file cannot be read
            bad.append(str(error))
        if bad:
            raise BadInput("\n  ".join(["bad data:", *bad]))

    def _fit(self, place: str, tokens: Tokens, data: Dataset) -> Iterator[Tokens]:
        """Drops, truncates or splits a row that is longer than `sequence_len`."""
        ids, labels = tokens
        limit = self.config.sequence_len
        pieces = [tokens]
        if len(ids) > limit:
            default = "split" if data.type == "completion" else "drop"
            strategy = self.config.excess_length_strategy or default
            if strategy == "raise":
                raise BadInput(f"{len(ids)} tokens, over sequence_len {limit}")
            if strategy == "drop":
                self.dropped[f"longer than {limit} tokens"].append(place)
                return
            starts = range(0, len(ids) if strategy == "split" else 1, limit)
            pieces = [(ids[i : i + limit], labels[i : i + limit]) for i in starts]
            self.notes[f"longer than {limit} tokens: {strategy}"] += 1
        useful = [piece for piece in pieces if any(piece[1][1:])]
        if not useful:
            self.dropped["with nothing to predict"].append(place)
        yield from useful
