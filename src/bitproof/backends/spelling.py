"""Finds members of a backend whose names look like misspellings of the protocol's."""

import inspect
from difflib import SequenceMatcher

from bitproof.backends.protocol import CAPABILITIES

_SIMILAR = 0.75  # difflib's ratio for one wrong letter in a name of four, such as `gemm`
# A name that is longer or shorter by more letters than this, such as `quantize_rows`, is a helper.
_LENGTH_SLACK = 2


def near_misses(backend: object) -> dict[str, str]:
    """For each member of the protocol that the backend seems to have misspelt, the misspelling.

    A class that defines the real member too has a helper with a similar name, and no misspelling.
    One that only inherits the real member has probably failed to override it.
    """
    found: dict[str, str] = {}
    defined: set[str] = set()
    for owner in (backend, *type(backend).__mro__):
        own = getattr(owner, "__dict__", {})
        defined.update(own)
        for name, value in own.items():
            if name.startswith("_") or name in CAPABILITIES or not _could_be_member(value):
                continue
            meant = max(CAPABILITIES, key=lambda member: _similarity(name, member))
            if _similarity(name, meant) >= _SIMILAR and meant not in defined:
                found.setdefault(meant, name)
    return found


def did_you_mean(member: str, misspelling: str) -> str:
    return f"It has {misspelling}, which bitproof never calls. Did you mean {member}?"


def _could_be_member(value: object) -> bool:
    return callable(value) or inspect.isroutine(value) or isinstance(value, bool | tuple | property)


def _similarity(name: str, member: str) -> float:
    """From 0 to 1, ignoring case and underscores."""
    name, member = (text.lower().replace("_", "") for text in (name, member))
    if abs(len(name) - len(member)) > _LENGTH_SLACK:
        return 0
    return SequenceMatcher(None, name, member).ratio()
