"""From a `--backend` argument to an instance."""

import inspect
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bitproof.backends.protocol import Backend
from bitproof.errors import BadInput, CannotRun, brief, unknown

BUILT_IN = {
    "bitproof": "bitproof.backends.runtime:Runtime",
    "torchao": "bitproof.backends.torchao:TorchAO",
    "torch": "bitproof.backends.torch:StockTorch",
    "transformer_engine": "bitproof.backends.transformer_engine:TransformerEngine",
    "torch_xla": "bitproof.backends.torch_xla:TorchXLA",
}


def for_device(names: Sequence[str], device: str) -> list[str]:
    """Of a suite's default backends, those that belong on this type of device."""
    if device == "xla":  # torch-xla takes the place of the other third parties
        return list(dict.fromkeys(name if name == "bitproof" else "torch_xla" for name in names))
    return [name for name in names if name != "transformer_engine" or device == "cuda"]


def load(name: str, methods: Sequence[str] = ("quantize",)) -> Backend:
    """A built-in backend, or `pkg.module:Class` from the environment or the current folder.

    It must have one of `methods`. For gradient clipping, a function does in place of a class.
    """
    if name not in BUILT_IN and ":" not in name:
        raise unknown("backend", name, [*BUILT_IN, "pkg.module:Class"])
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if name not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with _quiet():
            found = getattr(import_module(module), attribute)
        clips = "clip_grad_norm" in methods and not inspect.isclass(found)
        backend: Backend = _clipper(found) if clips else found()
    except Exception as error:
        kind = CannotRun if name in BUILT_IN else BadInput
        raise kind(f"cannot load backend {name!r}: {brief(error)}") from error
    if not any(callable(getattr(backend, method, None)) for method in methods):
        raise BadInput(f"backend {name!r} has no method {' or '.join(methods)}")
    return backend


@contextmanager
def _quiet() -> Iterator[None]:
    # On import, torchao logs a warning for each GPU library that it cannot load.
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _clipper(function: Any) -> Any:
    takes_groups = "fsdp_group" in inspect.signature(function).parameters
    return SimpleNamespace(
        **{"fsdp2_clip_grad_norm" if takes_groups else "clip_grad_norm": function}
    )
