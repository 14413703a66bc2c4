"""Finds the installed packages that a backend drives."""

import ast
import importlib.metadata
import inspect
import sys
from contextlib import suppress
from functools import cache

from bitproof.backends.loading import BUILT_IN, DISTRIBUTIONS

_ALWAYS_REPORTED = ("bitproof", "torch", "numpy")


@cache
def packages_of(backend: str) -> list[str]:
    """For a backend of the user's, which must be loaded: its own, and those that it imports."""
    if backend in BUILT_IN:
        return [DISTRIBUTIONS.get(backend, backend)]
    module = backend.partition(":")[0]
    imported = [module]
    with suppress(OSError, TypeError):  # it has no source
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
            if isinstance(node, ast.Import):
                imported += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imported.append(node.module)
    tops = dict.fromkeys(name.partition(".")[0] for name in imported)
    others = [top for top in tops if top not in {*sys.stdlib_module_names, *_ALWAYS_REPORTED}]
    providers = importlib.metadata.packages_distributions() if others else {}
    return list(dict.fromkeys(package for top in others for package in providers.get(top, ())))
