"""Reads YAML as plain mappings, lists and strings. The config's types then parse the strings.

YAML 1.1 would make `no` a boolean and `010` an octal number, and leave `1e-5` a string.
"""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from bitproof.errors import BadInput
from bitproof.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")


def read_document(path: Path, notes: list[str]) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES).replace("\n\ufeff", "\n")  # as in concatenated files
    document = parse(text, str(path), notes)
    if not isinstance(document, dict):
        why = f"expected lines such as `base_model: NAME`, and not {document!r:.60}"
        raise BadInput(f"{path} is not a config: {why}")
    return document


def parse(text: str, source: str, notes: list[str]) -> Any:
    """The one document in `text`. A key that is given twice adds a line to `notes`."""
    too_large = BadInput(f"{source} has over {MAX_DEPTH} levels or {MAX_VALUES} values")
    try:
        documents = [found for found in _Builder(text, notes).documents() if found is not None]
    except RecursionError:
        raise too_large from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit too
            raise too_large from None
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The cause is often on the line before. Quoting shows a tab or a no-break space.
        near = " and ".join(f"{own!r:.100}" for own in text.split("\n")[:line][-2:])
        hint = ". YAML is indented with spaces" if "'\\t" in near else ""
        raise BadInput(f"{source}, line {line}: {error.problem}, near {near}{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise BadInput(f"{source}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise BadInput(f"{source} holds {len(documents)} YAML documents, and not one")
    return documents[0] if documents else None


class _Builder:
    """Builds values from the parser's events, and stops at the first that is over a limit.

    PyYAML's loaders would build the whole document first, and expand aliases without a limit.
    """

    def __init__(self, text: str, notes: list[str]) -> None:
        self.events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CLoader", yaml.SafeLoader))
        self.notes = notes
        self.values = 0
        self.deepest = 0
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # a value, its size and its levels

    def documents(self) -> list[Any]:
        return [self._value(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]

    def _count(self, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if self.deepest > MAX_DEPTH or self.values > MAX_VALUES:
            raise RecursionError

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise yaml.YAMLError(f"no earlier value has the anchor &{event.anchor}")
            value, size, levels = self.anchors[event.anchor]
            self._count(size, depth + levels)
            return deepcopy(value)
        before, deepest, self.deepest = self.values, self.deepest, 0
        self._count(1, depth)
        self.anchors[event.anchor] = None, MAX_VALUES, 0  # a value that holds itself has no end
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.tag.endswith(":null") if event.tag else _is_plain(event, *_NULLS)
            value = None if is_null else event.value
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        else:
            value = [self._value(item, depth + 1) for item in self._items()]
        self.anchors[event.anchor] = value, self.values - before, self.deepest - depth
        self._count(0, deepest)
        return value

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        bases = []
        for key in self._items():
            name = str(self._value(key, depth)).rstrip()
            item = self._value(next(self.events), depth)
            if _is_plain(key, "<<"):
                bases += item if isinstance(item, list) else [item]
                continue
            if own.get(name, item) != item:
                self.notes.append(f"{name}: given twice, and line {key.start_mark.line + 1} holds")
            own[name] = item
        if not all(isinstance(base, dict) for base in bases):
            raise yaml.YAMLError("`<<` merges only mappings")
        return {name: item for mapping in (*reversed(bases), own) for name, item in mapping.items()}


def _is_plain(event: Any, *words: str) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style and event.value in words
