"""Turns one row of a data set into tokens, and marks those that the loss counts."""

import json
from collections import Counter
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from bitproof.errors import BadInput
from bitproof.train import templates
from bitproof.train.config import Config, Dataset

Tokens = tuple[list[int], list[bool]]
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request.\n\n### Instruction:\n"
_CONTEXT = ", paired with an input that provides further context"


class Prompter:
    def __init__(self, config: Config, data: Dataset, tokenizer: Any, notes: Counter[str]) -> None:
        self.config = config
        self.data = data
        self.tokenizer = tokenizer
        self.notes = notes
        self.columns, self.tokenize = {
            "alpaca": (["instruction", "output"], self._alpaca),
            "completion": ([data.field], self._completion),
            "chat_template": ([data.field_messages], self._chat),
        }[data.type]
        if data.type == "chat_template":
            own = tokenizer.chat_template and tokenizer.get_chat_template()
            self.template = templates.choose(config, data, own)
            ends = [self._encode(token) for token in config.eot_tokens or [tokenizer.eos_token]]
            if any(len(ids) != 1 for ids in ends):
                raise BadInput("eot_tokens: each must be one token. Add it under `tokens`")
            self.ends = {ids[0] for ids in ends}

    def __call__(self, row: Any) -> Tokens:
        if not isinstance(row, dict):
            raise BadInput(f"expected an object with fields, not {row!r:.60}")
        for name in self.columns:
            if name not in row:
                raise BadInput(f"no field {name!r}, only {list(row)!r:.200}")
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
        instruction, given, output = (_text(row, n) for n in ("instruction", "input", "output"))
        if not output.strip():
            return [], []
        context, section = (_CONTEXT, f"\n\n### Input:\n{given}") if given.strip() else ("", "")
        text = f"{_TASK}{context}. {_REQUEST}{instruction}{section}\n\n### Response:\n"
        prompt = self._opening(text)
        answer = self._closed(self._encode(output))
        return prompt + answer, [self.config.train_on_inputs] * len(prompt) + [True] * len(answer)

    def _completion(self, row: dict[str, Any]) -> Tokens:
        text = _text(row, self.data.field)
        ids = self._closed(self._opening(text)) if text.strip() else []
        return ids, [True] * len(ids)

    def _chat(self, row: dict[str, Any]) -> Tokens:
        if not (turns := self._turns(row[self.data.field_messages])):
            return [], []
        text = self._render(turns)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        spans = [self._span(text, turns, i) for i in range(len(turns))]
        labelled = [False] * len(ids)
        ends = []  # indices of the end-of-turn tokens that the loss may count
        for i, (turn, (start, stop)) in enumerate(zip(turns, spans, strict=True)):
            trained = self.config.train_on_inputs or turn["role"] in self.data.roles_to_train
            following = spans[i + 1][0] if i + 1 < len(spans) else len(text)
            end = None
            for at, (left, right) in enumerate(offsets):
                labelled[at] |= trained and left < stop and right > start
                if end is None and stop <= left < following and ids[at] in self.ends:
                    end = at
            if end is not None and (trained or self.data.train_on_eos == "all"):
                ends.append(end)
            elif trained:
                self.notes["turns end in no EOS token: set special_tokens or eot_tokens"] += 1
        for end in {"none": [], "last": ends[-1:]}.get(self.data.train_on_eos, ends):
            labelled[end] = True
        return ids, labelled

    def _turns(self, messages: Any) -> list[dict[str, str]]:
        data = self.data
        if isinstance(messages, str):  # a cell of a CSV file
            try:
                messages = json.loads(messages.strip() or "[]")
            except (ValueError, RecursionError):
                raise BadInput(f"{data.field_messages} is text, not a list of messages") from None
        role = data.message_property_mappings.get("role", data.message_field_role)
        content = data.message_property_mappings.get("content", data.message_field_content)
        roles = {alias: name for name, aliases in data.roles.items() for alias in aliases}
        turns = []
        for message in messages if isinstance(messages, list) else [messages] * bool(messages):
            if not (isinstance(message, dict) and message.get(role) and content in message):
                raise BadInput(f"a message needs {role!r} and {content!r}, not {message!r:.100}")
            if message.get("tool_calls"):
                raise BadInput("tool calls are not supported")
            name = _text(message, role)
            turns.append({"role": roles.get(name, name), "content": _text(message, content)})
        return turns

    def _render(self, turns: list[dict[str, str]]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, chat_template=self.template, tokenize=False
            )
        except TemplateError as error:
            raise BadInput(f"the chat template fails: {error}") from None

    def _span(self, text: str, turns: list[dict[str, str]], i: int) -> tuple[int, int]:
        """Where turn i's content lies in `text`.

        A search could find the same words in another turn. So this renders the chat again with
        that content replaced, and takes the part that differs.
        """
        other = self._render([*turns[:i], turns[i] | {"content": "\ue000"}, *turns[i + 1 :]])
        start = len(commonprefix([text, other]))  # noqa: RUF071 (characters, not paths)
        after = commonprefix([text[start:][::-1], other[start:][::-1]])  # noqa: RUF071
        return start, len(text) - len(after)


def _text(row: dict[str, Any], name: str) -> str:
    value = row.get(name)
    if isinstance(value, dict | list | bytes):
        raise BadInput(f"{name} is a {type(value).__name__}, not text")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{name} holds half of a surrogate pair") from None
    return text
