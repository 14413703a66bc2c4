"""Reads YAML as plain mappings, lists and strings. The config's types then parse the strings.

YAML 1.1 would make `no` a boolean and `010` an octal number, and leave `1e-5` a string.
"""

from collections import ChainMap
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from bitproof.errors import BadInput
from bitproof.train.text import read_lines

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000


def read_document(path: Path, notes: list[str]) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES} bytes, which is too large for a config")
    document = parse("".join(read_lines(path)), str(path), notes)
    if not isinstance(document, dict):
        raise BadInput(f"{path} is not a config: expected lines such as `base_model: NAME`")
    return document


def parse(text: str, source: str, notes: list[str]) -> Any:
    """The one document in `text`. A key that is given twice adds a line to `notes`."""
    loader = partial(_StringLoader, notes=notes)
    try:
        documents = [d for d in yaml.load_all(text, loader) if d is not None]  # type: ignore[arg-type]
    except RecursionError:
        raise BadInput(f"{source} has over {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tab = ". YAML is indented with spaces" if "'\\t'" in str(error.problem) else ""
        raise BadInput(f"{source}, line {line}: {error.problem}{tab}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{source}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise BadInput(f"{source} holds {len(documents)} YAML documents, and not one")
    return documents[0] if documents else None


class _StringLoader(yaml.SafeLoader):
    """Keeps scalars as strings, and counts an alias at its expanded size."""

    def __init__(self, text: str, notes: list[str]) -> None:
        super().__init__(text)
        self.notes = notes
        self.depth = 0
        self.values = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        self.values += 1
        if self.depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise RecursionError  # as PyYAML's own composer does on far deeper nesting
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        self.depth += 1
        is_mapping = isinstance(node, yaml.MappingNode)
        value = self._mapping(node) if is_mapping else list(map(self.construct_object, node.value))
        self.depth -= 1
        return value

    def _mapping(self, node: yaml.Node) -> dict[str, Any]:
        """PyYAML's `flatten_mapping` is not used: it expands `<<` with no limit on the size."""
        own: dict[str, Any] = {}
        bases = []
        for key, value in node.value:
            name = str(self.construct_object(key)).strip()
            item = self.construct_object(value)
            if key.tag.endswith(":merge"):
                bases += item if isinstance(item, list) else [item]
                continue
            if own.get(name, item) != item:
                self.notes.append(f"{name}: given twice, and line {key.start_mark.line + 1} holds")
            own[name] = item
        if not all(isinstance(base, dict) for base in bases):
            raise yaml.YAMLError("`<<` merges only mappings")
        return dict(ChainMap(own, *bases))
