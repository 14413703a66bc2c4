"""Tokenizes a chat with its template, and marks the turns and end tokens that the loss counts."""

from collections import Counter
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from bitproof.errors import BadInput
from bitproof.train.config.schema import Config, Dataset
from bitproof.train.data import templates
from bitproof.train.data.messages import Chat, Turn, has_tool_calls, read_chat, role_names
from bitproof.train.data.values import Tokens, as_text

Span = tuple[int, int]  # of characters in the rendered chat
_MARK = "\ue000"  # a private-use character, which no template writes
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_END_WITHIN = 3  # as in axolotl, the most tokens that may lie between a turn and its end token


class ChatTokenizer:
    def __init__(self, config: Config, data: Dataset, tokenizer: Any, notes: Counter[str]) -> None:
        self.config = config
        self.data = data
        self.tokenizer = tokenizer
        self.notes = notes
        self._first_cause = ""  # why a row first had to be read bare
        own = tokenizer.chat_template and tokenizer.get_chat_template()
        try:
            self.template = templates.choose(config, data, own)
        except BadInput as error:
            raise BadInput(f"chat_template: {error}") from None
        names = {} if config.rules.bare_chats else role_names(data)
        self.trained_roles = {names.get(role, role) for role in data.roles_to_train}
        eot_tokens = config.eot_tokens or [tokenizer.eos_token]
        eots = [tokenizer.encode(token, add_special_tokens=False) for token in eot_tokens]
        if any(len(ids) != 1 for ids in eots):
            raise BadInput("eot_tokens: each must be one token. Add it under `tokens`")
        # Each kind of end token, with the turns after which it is trained.
        eot, eos = {ids[0] for ids in eots}, {tokenizer.eos_token_id}
        self.ends = [(eot, data.train_on_eot or data.train_on_eos), (eos, data.train_on_eos)]
        if config.rules.bare_chats:
            self.ends = [(eot, data.train_on_eos)]

    def __call__(self, row: dict[str, Any]) -> Tokens:
        chat, text = self._rendered(row)
        if not chat.turns:
            return [], []
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = encoded["input_ids"]
        left, right = np.reshape(encoded["offset_mapping"], (-1, 2)).T
        spans = [self._span(text, chat, i) for i in range(len(chat.turns))]
        labelled = np.zeros(len(ids), bool)
        trained = []
        gaps = []  # for each turn, the indices of the tokens among which its end may be
        for i, (start, stop) in enumerate(spans):
            by_role = self.config.train_on_inputs or chat.turns[i]["role"] in self.trained_roles
            trained.append(chat.trained.get(i, by_role))
            labelled |= trained[i] & (left < stop) & (right > start)
            following = spans[i + 1][0] if i + 1 < len(spans) else len(text)
            gap = np.flatnonzero((stop <= left) & (left < following)).tolist()
            gaps.append(gap if self.config.rules.bare_chats else gap[: _END_WITHIN + 1])
        labelled[self._ends(ids, gaps, trained)] = True
        return ids, labelled.tolist()

    def _ends(self, ids: list[int], gaps: list[list[int]], trained: list[bool]) -> list[int]:
        """The indices of the end tokens that the loss counts."""
        counted = []
        unended = {i for i, on in enumerate(trained) if on}
        for tokens, after in self.ends:
            found = []
            for i, gap in enumerate(gaps):
                end = next((at for at in gap if ids[at] in tokens), None)
                if end is not None and (trained[i] or after == "all"):
                    found.append(end)
                    unended.discard(i)
            counted += {"none": [], "last": found[-1:]}.get(after, found)
        if unended:
            why = "turns end in no EOS token: set special_tokens or eot_tokens"
            self.notes[why] += len(unended)
        return counted

    def _rendered(self, row: dict[str, Any]) -> tuple[Chat, str]:
        """The chat and its text. What the template cannot take is left out, with a note."""
        try:
            chat = read_chat(row, self.data, bare=self.config.rules.bare_chats)
            text = self._render(chat.turns, chat.tools)
        except BadInput as error:
            chat = read_chat(row, self.data, bare=True)
            text = self._render(chat.turns, [])
            if has_tool_calls(row, self.data):
                raise
            self._first_cause = self._first_cause or str(error)
            self.notes[f"rows keep only role and content. In the first, {self._first_cause}"] += 1
        self._account_for_the_rest(chat, text)
        return chat, text

    def _account_for_the_rest(self, chat: Chat, text: str) -> None:
        """Names odd roles, and the tools, calls and reasoning that are not in the text."""
        odd = {turn["role"] for turn in chat.turns} - _USUAL_ROLES - self.trained_roles
        if odd and not self.config.train_on_inputs:
            self.notes["rows have an unknown role, whose turns do not train: see `roles`"] += 1
        if chat.tools and self._render(chat.turns, []) == text:
            self.notes["rows have tools, which the chat template leaves out"] += 1
        if self._is_left_out("tool_calls", chat, text):
            raise BadInput(f"the chat template leaves out tool calls. {templates.USE_OWN}")
        if self._is_left_out(key := self.data.template_thinking_key, chat, text):
            self.notes[f"rows have {key}, which the chat template leaves out"] += 1

    def _is_left_out(self, key: str, chat: Chat, text: str) -> bool:
        if not any(turn.get(key) for turn in chat.turns):
            return False
        without = [{k: v for k, v in turn.items() if k != key} for turn in chat.turns]
        try:
            return self._render(without, chat.tools) == text
        except BadInput:  # the template needs it
            return False

    def _render(self, turns: list[Turn], tools: list[Any]) -> str:
        if not turns:
            return ""
        options = self.config.chat_template_kwargs | {"tokenize": False, "tools": tools or None}
        try:
            text = self.tokenizer.apply_chat_template(turns, chat_template=self.template, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the chat template fails: {error}") from None
        return as_text(text, "the chat")

    def _span(self, text: str, chat: Chat, i: int) -> Span:
        """Where turn i's content, reasoning and tool calls lie in `text`.

        A search could find the same words in another turn. So this renders the chat again with
        that turn emptied, and takes the part that differs.
        """
        before, turn, after = chat.turns[:i], chat.turns[i], chat.turns[i + 1 :]
        emptied = {"role": turn["role"], "content": _MARK}
        if not turn.get("tool_calls"):
            return _difference(text, self._render([*before, emptied, *after], chat.tools))
        # Later turns may refer to the call, so the chat is cut off after it.
        cut = self._render([*before, turn], chat.tools)
        start, stop = _difference(cut, self._render([*before, emptied], chat.tools))
        if text.startswith(cut[:stop]):
            return start, stop
        # The template writes the last turn of a chat in its own way, as Qwen3's does.
        return _difference(text, self._render([*before, emptied, *after], chat.tools))


def _difference(text: str, other: str) -> Span:
    start = len(commonprefix([text, other]))  # noqa: RUF071 (characters, not paths)
    after = commonprefix([text[start:][::-1], other[start:][::-1]])  # noqa: RUF071
    return start, len(text) - len(after)
