"""Loads the tokenizer, and tokenizes the data sets. This runs once, before any rank starts."""

import hashlib
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from bitproof.errors import BadInput, brief
from bitproof.train.config.schema import Config, Dataset, PretrainingDataset
from bitproof.train.data import templates
from bitproof.train.data.prompts import Prompter
from bitproof.train.data.sources import read_rows
from bitproof.train.data.values import Tokens

MAX_BAD_ROWS = 10
_AXOLOTL_PIECES = 64  # axolotl truncates a `completion` row at this many times sequence_len
_MAX_OVERLAP = 256  # tokens that two windows of a document share, as in axolotl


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
    train = reader.read(config.datasets or config.pretraining_dataset)
    shuffled = config.shuffle_merged_datasets
    if len(config.datasets) <= 1 and config.curriculum_sampling:
        shuffled = False
    if shuffled:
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
    if config.chat_template == templates.OWN:  # so that the model is prompted as it was trained
        _adopt_first_chats_template(config, tokenizer)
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
    if config.rules.bare_chats:
        _adopt_first_chats_template(config, tokenizer)
    else:
        with suppress(BadInput):  # the config's check has named a template that does not exist
            tokenizer.chat_template = templates.choose(config, None, tokenizer.chat_template)
    return tokenizer


def _adopt_first_chats_template(config: Config, tokenizer: Any) -> None:
    if chats := [data for data in config.datasets if data.type == "chat_template"]:
        tokenizer.chat_template = templates.choose(config, chats[0], tokenizer.chat_template)


class _Reader:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.dropped: dict[str, list[str]] = defaultdict(list)
        self.notes: Counter[str] = Counter()

    def read(self, datasets: Sequence[Dataset]) -> Samples:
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
        wanted = self._rows_of_the_run() if isinstance(data, PretrainingDataset) else math.inf
        bad = []
        try:
            infer = self.config.rules.infer_files
            for place, row in read_rows(data, prompter.columns, self.notes, infer):
                try:
                    for sample in self._fit(place, prompter(row), data):
                        wanted -= self._share_of_a_row(sample)
                        yield sample
                except BadInput as error:
                    bad.append(f"{place}: {error}")
                if len(bad) == MAX_BAD_ROWS or wanted <= 0:
                    break
        except BadInput as error:  # the rest of the file cannot be read
            bad.append(str(error))
        if bad:
            raise BadInput("\n  ".join(["bad data:", *bad]))

    def _rows_of_the_run(self) -> int:
        """How many rows of a batch all steps take. A corpus may be far too large to read whole."""
        config = self.config
        ranks = (config.dp_replicate_size or 1) * (config.dp_shard_size or 1)
        per_step = ranks * config.micro_batch_size * config.gradient_accumulation_steps
        return per_step * (config.max_steps or 1)

    def _share_of_a_row(self, sample: Tokens) -> float:
        return len(sample[0]) / self.config.sequence_len if self.config.sample_packing else 1

    def _fit(self, place: str, tokens: Tokens, data: Dataset) -> Iterator[Tokens]:
        document = isinstance(data, PretrainingDataset) and data.type == "pretrain"
        pieces = self._windows(tokens) if document else self._cut(tokens, data)
        useful = [piece for piece in pieces if any(piece[1][1:])]
        if not pieces:
            self.dropped[f"longer than {self.config.sequence_len} tokens"].append(place)
        elif not useful:
            self.dropped["with nothing to predict"].append(place)
        yield from useful

    def _cut(self, tokens: Tokens, data: Dataset) -> list[Tokens]:
        """Drops, truncates or splits a row that is longer than `sequence_len`."""
        ids, labels = tokens
        limit = self.config.sequence_len
        if len(ids) <= limit:
            return [tokens]
        asked = self.config.excess_length_strategy
        splits = data.type == "completion" and not (self.config.rules.rows_follow_type and asked)
        strategy = "split" if splits else asked or "drop"
        if strategy == "raise":
            raise BadInput(f"{len(ids)} tokens, over sequence_len {limit}")
        if strategy == "drop":
            return []
        self.notes[f"longer than {limit} tokens: {strategy}"] += 1
        starts = range(0, len(ids) if splits else 1, limit)
        if len(starts) > _AXOLOTL_PIECES:
            self.notes[f"kept whole, where axolotl keeps their first {_AXOLOTL_PIECES} pieces"] += 1
        return [(ids[i : i + limit], labels[i : i + limit]) for i in starts]

    def _windows(self, tokens: Tokens) -> list[Tokens]:
        """Cuts a document to pretrain on, as axolotl does.

        Packed, it becomes overlapping windows, each with any BOS and an EOS. Otherwise only its
        start is kept, with no EOS.
        """
        ids = tokens[0]
        limit = self.config.sequence_len
        if not (self.config.sample_packing and ids):
            if len(ids) > limit - 2:
                self.notes[f"longer than {limit - 2} tokens: truncate"] += 1
            windows = [ids[: limit - 2]]
        else:
            start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            text = ids[len(start) :]
            size = max(limit - 1 - len(start), 1)
            overlap = min(_MAX_OVERLAP, (limit - 1) // 2, size - 1)
            firsts = range(0, max(len(text) - overlap, 1), size - overlap)
            eos = self.tokenizer.eos_token_id
            windows = [[*start, *text[i : i + size], eos][:limit] for i in firsts]
        return [(window, [True] * len(window)) for window in windows]
