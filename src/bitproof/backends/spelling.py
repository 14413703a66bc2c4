"""Finds members of a backend whose names look like misspellings of the protocol's."""

import inspect
from difflib import SequenceMatcher

from bitproof.backends.protocol import CAPABILITIES

# Letters that either name may have to itself. One wrong letter costs two, and so does a swap.
_MAX_DISTANCE = 2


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
            meant = min(CAPABILITIES, key=lambda member: _distance(name, member))
            if _distance(name, meant) <= _MAX_DISTANCE and meant not in defined:
                found.setdefault(meant, name)
    return found


def did_you_mean(member: str, misspelling: str) -> str:
    return f"It has {misspelling}, which bitproof never calls. Did you mean {member}?"


def _could_be_member(value: object) -> bool:
    return callable(value) or inspect.isroutine(value) or isinstance(value, bool | tuple | property)


def _distance(name: str, member: str) -> int:
    """How many letters of the two names have no match in the other, ignoring case and `_`."""
    name, member = (text.lower().replace("_", "") for text in (name, member))
    matched = sum(block.size for block in SequenceMatcher(None, name, member).get_matching_blocks())
    return len(name) + len(member) - 2 * matched
