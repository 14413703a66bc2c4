"""Reads YAML as plain mappings, lists and strings. The config's types then parse the strings.

YAML 1.1 would make `no` a boolean and `010` an octal number, and leave `1e-5` a string.
"""

import re
import unicodedata
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from bitproof.errors import BadInput
from bitproof.train.data.text import TooLarge, read_lines

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
# libyaml parses far faster, but not every PyYAML has it, and it refuses a little more.
_PARSERS = (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader)
# A space that YAML takes for a letter, where it expects a plain one: after a key, or as an indent.
_ODD_SPACE = re.compile(r"[ -]*(?:\w[\w.-]*:)?([^\S\0-\x7f\x85]|[\u200b\u2060])")


def read_document(path: Path, notes: list[str]) -> dict[str, Any]:
    text = _read(path)
    document = parse(text, str(path), notes)
    if not isinstance(document, dict):
        why = _odd_space(text.split("\n")) or "expected lines such as `base_model: NAME`"
        raise BadInput(f"{path} is not a config: {why}")
    return document


def _read(path: Path) -> str:
    """Reads in one pass, and no further than the limit, since `path` may be an endless pipe."""
    lines = []
    size = 0
    with suppress(TooLarge):
        for line in read_lines(path, MAX_BYTES + 1):
            lines.append(line)
            size += len(line.encode())
            if size > MAX_BYTES:
                break
        else:
            return "".join(lines)
    raise BadInput(f"{path} is over {MAX_BYTES} bytes, which is too large for a config")


def parse(text: str, source: str, notes: list[str]) -> Any:
    """The one document in `text`. A key that is given twice adds a line to `notes`."""
    loader = partial(_StringLoader, notes=notes)
    try:
        _check_size(text)
        documents = [d for d in yaml.load_all(text, loader) if d is not None]  # type: ignore[arg-type]
    except RecursionError:
        raise BadInput(f"{source} has over {MAX_DEPTH} levels or {MAX_VALUES} values") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tab = "YAML is indented with spaces" if "'\\t'" in str(error.problem) else None
        hint = tab or _odd_space(text.split("\n")[:line])
        said = f"{error.problem}. {hint}" if hint else error.problem
        raise BadInput(f"{source}, line {line}: {said}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{source}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise BadInput(f"{source} holds {len(documents)} YAML documents, and not one")
    return documents[0] if documents else None


def _check_size(text: str) -> None:
    """Stops at the first value over a limit. PyYAML would first build the whole document."""
    for parser in _PARSERS:
        depth = 0
        values = 0
        with suppress(yaml.YAMLError):  # loading it reports the error
            for event in yaml.parse(text, parser):
                values += isinstance(event, yaml.NodeEvent)
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_DEPTH + 1 or values > MAX_VALUES:
                    raise RecursionError
            return


def _odd_space(lines: list[str], first: int = 1) -> str | None:
    """Names the last such space in `lines`, which are numbered from `first`."""
    for number, line in reversed(list(enumerate(lines, first))):
        if found := _ODD_SPACE.match(line):
            name = unicodedata.name(found[1]).lower()
            return f"Line {number} has a {name} (U+{ord(found[1]):04X}) in place of a plain space"
    return None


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
            if not node.style and (odd := _odd_space([node.value], node.start_mark.line + 1)):
                self.notes.append(odd)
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
        return {name: item for mapping in (*reversed(bases), own) for name, item in mapping.items()}
