"""Turns one row of a data set into tokens, and marks those that the loss counts."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from bitproof.errors import BadInput
from bitproof.train.config.schema import Config, Dataset
from bitproof.train.data.chats import ChatTokenizer
from bitproof.train.data.values import Tokens, as_structure, as_text

_TOKENIZED = {"input_ids", "attention_mask", "labels"}
_UNLABELLED = -100
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request.\n\n### Instruction:\n"
_CONTEXT = ", paired with an input that provides further context"


class Prompter:
    def __init__(self, config: Config, data: Dataset, tokenizer: Any, notes: Counter[str]) -> None:
        self.config = config
        self.data = data
        self.tokenizer = tokenizer
        self.tokenize: Callable[[dict[str, Any]], Tokens]
        kind: str | None = data.type
        if kind == "chat_template":
            self.columns = [data.field_messages]
            self.tokenize = ChatTokenizer(config, data, tokenizer, notes)
        else:
            self.columns, self.tokenize = {
                "alpaca": (["instruction", "output"], self._alpaca),
                "completion": ([data.field], self._completion),
                "pretrain": ([data.field], self._document),
                None: (["input_ids", "labels"], self._tokenized),
            }[kind]

    def __call__(self, row: Any) -> Tokens:
        if not isinstance(row, dict):
            raise BadInput(f"expected an object with fields, not {row!r:.60}")
        if row.keys() >= _TOKENIZED and not self.config.rules.rows_follow_type:  # as in axolotl
            return self._tokenized(row)
        for name in self.columns:
            if name not in row:
                hint = "" if self.data.type else ". Rows that are not tokenized need a `type`"
                raise BadInput(f"no field {name!r}, only {list(row)!r:.200}{hint}")
        return self.tokenize(row)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _opening(self, text: str) -> list[int]:
        """Encodes the start of a sample: with a BOS if the tokenizer adds one, and with no EOS."""
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids

    def _closed(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _alpaca(self, row: dict[str, Any]) -> Tokens:
        names = "instruction", "input", "output"
        instruction, given, output = (as_text(row.get(name), name) for name in names)
        if not output.strip():
            return [], []
        context, section = (_CONTEXT, f"\n\n### Input:\n{given}") if given.strip() else ("", "")
        text = f"{_TASK}{context}. {_REQUEST}{instruction}{section}\n\n### Response:\n"
        prompt = self._opening(text)
        answer = self._closed(self._encode(output))
        return prompt + answer, [self.config.train_on_inputs] * len(prompt) + [True] * len(answer)

    def _completion(self, row: dict[str, Any]) -> Tokens:
        text = as_text(row.get(self.data.field), self.data.field)
        ids = self._closed(self._opening(text)) if text.strip() else []
        return ids, [True] * len(ids)

    def _document(self, row: dict[str, Any]) -> Tokens:
        text = as_text(row.get(self.data.field), self.data.field)
        ids = self._opening(text) if text.strip() else []
        return ids, [True] * len(ids)

    def _tokenized(self, row: dict[str, Any]) -> Tokens:
        ids, labels = _integers(row, "input_ids"), _integers(row, "labels")
        masked = row.get("attention_mask") is not None
        mask = _integers(row, "attention_mask") if masked else [1] * len(ids)
        if not len(ids) == len(labels) == len(mask):
            raise BadInput("input_ids, labels and attention_mask differ in length")
        if ids and not 0 <= min(ids) <= max(ids) < len(self.tokenizer):
            raise BadInput(f"input_ids must be below the tokenizer's {len(self.tokenizer)} tokens")
        kept = [(token, label) for token, label, on in zip(ids, labels, mask, strict=True) if on]
        if any(label not in (token, _UNLABELLED) for token, label in kept):
            raise BadInput(f"each label must be its own token, unshifted, or {_UNLABELLED}")
        return [token for token, _ in kept], [label != _UNLABELLED for _, label in kept]


def _integers(row: dict[str, Any], name: str) -> list[int]:
    values = as_structure(row[name], name)
    if not (isinstance(values, list) and all(isinstance(value, int) for value in values)):
        raise BadInput(f"{name} must be a list of whole numbers, not {values!r:.60}")
    return values
