"""Paths as users type them."""

import os
from pathlib import Path


def expand_user(path: str | Path) -> Path:
    """Expands `~` as a shell does: the name of an unknown user stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111, since pathlib raises on an unknown user


def real_path(path: str | Path) -> Path:
    """The absolute path with no links in it. Unlike `Path.resolve`, it never raises on a loop."""
    return Path(os.path.realpath(expand_user(path)))
