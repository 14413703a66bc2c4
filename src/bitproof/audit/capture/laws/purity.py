"""Tells from its code whether a function can be called again, on copies, and change nothing.

It can if all that it reaches, apart from its arguments, is constants, numerical libraries and more
such functions. Any doubt counts against it.
"""

import dis
import enum
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch

_LIBRARIES = (
    "torch",
    "numpy",
    "math",
    "cmath",
    "triton",
    "operator",
    "itertools",
    "functools",
    "typing",
)
_CONSTANTS = bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum
# Names that may reach state outside the call, even through those libraries.
_STATEFUL = {"distributed", "random", "seed", "manual_seed", "Generator", "save", "ops", "backends"}
_STATEFUL |= {
    "print",
    "open",
    "globals",
    "setattr",
    "exec",
    "eval",
    "input",
    "__dict__",
    "__class__",
}
_MOST = 200  # functions that are read


def is_plain(value: object) -> bool:
    """Whether it is a constant, or a tuple of those."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_plain, value))
    return isinstance(value, _CONSTANTS)


def is_pure(*functions: object, owner: type | None = None) -> bool:
    """They may name `owner`, whose own attributes the caller has checked."""
    waiting, seen = list(functions), {id(owner)}
    while waiting:
        if id(value := waiting.pop()) in seen or is_plain(value) or _is_of_library(value):
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, staticmethod | classmethod):
            waiting.append(value.__func__)
        elif inspect.isfunction(value) and hasattr(value, "__wrapped__") and _is_decorator(value):
            waiting.append(value.__wrapped__)
        elif inspect.isfunction(value) and len(seen) < _MOST and not _has_effects(value):
            waiting += _reached_by(value)
        else:
            return False
    return True


def _is_decorator(function: Any) -> bool:
    """Whether it is one of torch's, such as `no_grad`."""
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _is_of_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        name = value.__name__
    elif inspect.isfunction(value):
        name = "" if hasattr(value, "__wrapped__") else str(value.__globals__.get("__name__"))
    elif inspect.isclass(value) or inspect.isbuiltin(value):
        name = str(value.__module__)
    else:  # a compiled kernel of Triton's, or one of NumPy's ufuncs
        name = type(value).__module__ if callable(value) else ""
        name = name if name.startswith(("triton", "numpy")) else ""
    parts = name.split(".")
    return parts[0] in _LIBRARIES and _STATEFUL.isdisjoint(parts)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _has_effects(function: Any) -> bool:
    outer = function.__code__.co_freevars
    for code in _codes(function.__code__):
        if not _STATEFUL.isdisjoint(code.co_names):
            return True
        last = None
        for own in dis.get_instructions(code):
            if own.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"):
                return True
            if own.opname == "STORE_DEREF" and own.argval in outer:
                return True
            if own.opname == "STORE_ATTR" and last == "LOAD_GLOBAL":
                return True
            last = last if own.opname == "LOAD_ATTR" else own.opname
    return bool(vars(function).keys() - {"__wrapped__"})


def _reached_by(function: Any) -> list[object]:
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    for code in _codes(function.__code__):
        names = (own.argval for own in dis.get_instructions(code) if own.opname == "LOAD_GLOBAL")
        found += [function.__globals__[name] for name in names if name in function.__globals__]
    return found
