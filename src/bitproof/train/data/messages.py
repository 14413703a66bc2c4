"""Turns a row of a chat data set into the turns and tools that a chat template takes."""

from dataclasses import dataclass, field
from typing import Any

from bitproof.errors import BadInput
from bitproof.train.config.schema import Dataset
from bitproof.train.data.tables import with_numbers
from bitproof.train.data.values import as_structure, as_text

Turn = dict[str, Any]
_THOUGHTS = (
    ("<think>", "</think>"),
    ("<reasoning>", "</reasoning>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
)
_SOLUTION = "<|begin_of_solution|>", "<|end_of_solution|>"


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)
    # By the index of a turn, whether to train on it, where the row itself says so.
    trained: dict[int, bool] = field(default_factory=dict)


def role_names(data: Dataset) -> dict[str, str]:
    """For each name that a role has in the data, its name in the template."""
    return {alias: name for name, aliases in data.roles.items() for alias in aliases}


def read_chat(row: dict[str, Any], data: Dataset, *, bare: bool = False) -> Chat:
    """A `bare` chat has only the role and the content of each message."""
    messages = row[data.field_messages]
    if isinstance(messages, str):
        messages = as_structure(messages, data.field_messages)
    messages = messages if isinstance(messages, list) else [messages] * bool(messages)
    turns = [_turn(message, data, bare) for message in messages]
    if bare or not turns:
        return Chat(turns)
    flags = [with_numbers(message.get(data.message_field_training)) for message in messages]
    if turns[0]["role"] != "system" and row.get("system") is not None:
        turns.insert(0, {"role": "system", "content": as_text(row["system"], "system")})
        flags.insert(0, None)
    if data.drop_system_message and turns[0]["role"] == "system":
        del turns[0], flags[0]
    trained = {i: bool(flag) for i, flag in enumerate(flags) if flag is not None}
    return Chat(turns, _functions(row.get(data.field_tools), "tools", "parameters"), trained)


def has_tool_calls(row: dict[str, Any], data: Dataset) -> bool:
    messages = as_structure(row[data.field_messages], data.field_messages)
    messages = messages if isinstance(messages, list) else [messages]
    return any(message.get("tool_calls") for message in messages)


def _turn(message: Any, data: Dataset, bare: bool) -> Turn:
    thinking = data.template_thinking_key
    sources = {
        "role": data.message_field_role,
        "content": data.message_field_content,
        thinking: data.field_thinking,
    } | data.message_property_mappings
    role, content = sources["role"], sources["content"]
    named = isinstance(message, dict) and message.get(role)
    if not (named and (content in message or message.get("tool_calls"))):
        raise BadInput(f"a message needs {role!r} and {content!r}, not {message!r:.100}")
    # The template may read any other key. In Parquet and on the hub, an absent key is null.
    turn = {key: value for key, value in message.items() if key not in sources.values()}
    turn |= {key: message[source] for key, source in sources.items() if source in message}
    turn = {key: value for key, value in turn.items() if value is not None}
    name = as_text(turn["role"], role)
    turn["role"] = role_names(data).get(name, name)
    turn["content"] = _joined(turn.get("content"), content)
    if bare:
        return {"role": turn["role"], "content": turn["content"]}
    if thinking in turn:
        turn[thinking] = _joined(turn[thinking], thinking)
    if calls := _functions(turn.pop("tool_calls", None), "tool_calls", "arguments"):
        turn["tool_calls"] = calls
    if data.split_thinking and turn["role"] == "assistant":
        turn |= _split_thinking(turn["content"], thinking)
    return with_numbers(turn)


def _joined(content: Any, name: str) -> str:
    """Content is text, or a list of parts that each hold text."""
    if not isinstance(content, list):
        return as_text(content, name)
    texts = []
    for part in content:
        if not isinstance(part, dict):
            part = {"text": part}
        if part.get("type") not in (None, "text"):
            raise BadInput(f"{name} has a part of type {part['type']!r:.30}, and only text trains")
        if part.get("train") is not None or part.get("weight") is not None:
            raise BadInput(f"`train` and `weight` on a part of {name} are not supported")
        texts.append(as_text(part.get("text") or part.get("content") or part.get("value"), name))
    return "".join(texts)


def _functions(value: Any, name: str, inner: str) -> list[Any]:
    """A list of tools or of calls. It, or the `inner` field of a function, may be JSON text."""
    items = _without_nulls(as_structure(value, name)) or []
    if not isinstance(items, list):
        raise BadInput(f"{name} must be a list, not {items!r:.60}")
    for item in items:
        function = item.get("function") if isinstance(item, dict) else None
        if isinstance(function, dict) and isinstance(function.get(inner), str):
            function[inner] = as_structure(function[inner], f"{inner} in {name}")
    return items


def _without_nulls(value: Any) -> Any:
    """Arrow gives each mapping the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _split_thinking(content: str, key: str) -> Turn:
    """Moves reasoning that is marked inside the content to a key of its own."""
    for marks in _THOUGHTS:
        if (thought := _between(content, *marks)) is not None:
            rest = content.partition(marks[1])[2].lstrip()
            solution = _between(rest, *_SOLUTION)
            return {key: thought, "content": rest if solution is None else solution}
    return {}


def _between(text: str, opening: str, closing: str) -> str | None:
    if opening not in text or closing not in text:
        return None
    return text.partition(opening)[2].partition(closing)[0].strip()
