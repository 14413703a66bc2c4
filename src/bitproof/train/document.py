"""YAML as plain mappings, lists and strings. The config's own types then read the strings.

YAML 1.1 would make `no` a boolean and `010` an octal number, and leave `1e-5` a string.
"""

from pathlib import Path
from typing import Any

import yaml

from bitproof.errors import BadInput
from bitproof.train.text import read_lines

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 100_000


def read_document(path: Path, notes: list[str]) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES} bytes, which is too large for a config")
    document = parse("".join(read_lines(path)), str(path), notes)
    if not isinstance(document, dict):
        raise BadInput(f"{path} is not a config: expected lines such as `base_model: NAME`")
    return document


def parse(text: str, source: str, notes: list[str]) -> Any:
    try:
        return _Reader(text, source, notes).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tab = ". YAML is indented with spaces" if "'\\t'" in str(error.problem) else ""
        raise BadInput(f"{source}, line {line}: {error.problem}{tab}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{source}: {str(error).splitlines()[0]}") from None


class _Reader:
    def __init__(self, text: str, source: str, notes: list[str]) -> None:
        self.text, self.source, self.notes, self.values = text, source, notes, 0

    def document(self) -> Any:
        depth = 0
        for event in yaml.parse(self.text, yaml.SafeLoader):  # composing recurses, and this not
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._bound(depth)
        found = [self._value(node, 0) for node in yaml.compose_all(self.text, yaml.SafeLoader)]
        found = [document for document in found if document is not None]
        if len(found) > 1:
            raise BadInput(f"{self.source} holds {len(found)} YAML documents, and not one")
        return found[0] if found else None

    def _bound(self, depth: int) -> None:
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise BadInput(f"{self.source} has over {MAX_DEPTH} levels or {MAX_VALUES} values")

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        self._bound(depth)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            name, value = str(self._value(key, depth + 1)).strip(), self._value(item, depth + 1)
            if key.tag.endswith(":merge"):
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise BadInput(f"{self.source}: `<<` merges only mappings")
                    merged = base | merged
                continue
            if own.get(name, value) != value:
                self.notes.append(f"{name}: given twice, and line {key.start_mark.line + 1} holds")
            own[name] = value
        return merged | own
