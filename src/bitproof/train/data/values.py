"""Reads one field of a row as text, or as a list or mapping."""

import json
from typing import Any

from bitproof.errors import BadInput
from bitproof.train.data.tables import with_numbers

Tokens = tuple[list[int], list[bool]]  # a sample's token ids, and which of them the loss counts


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise BadInput(f"{name} is a {type(value).__name__}, not text")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput(f"{name} holds half of a surrogate pair") from None
    return text


def as_structure(value: Any, name: str) -> Any:
    """A field may hold its list or mapping as JSON text, as every cell of a CSV file does."""
    try:
        return json.loads(value.strip() or "[]") if isinstance(value, str) else with_numbers(value)
    except (ValueError, RecursionError):
        raise BadInput(f"{name} is not JSON: {value!r:.60}") from None
