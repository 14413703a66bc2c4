"""From a `--backend` argument to an instance."""

import sys
from importlib import import_module
from pathlib import Path

from bitproof.backends.protocol import Backend
from bitproof.errors import BadInput, CannotRun, brief, unknown

BUILT_IN = {
    "bitproof": "bitproof.backends.runtime:Runtime",
    "torchao": "bitproof.backends.torchao:TorchAO",
}


def load(name: str) -> Backend:
    """A built-in backend, or `pkg.module:Class` from the environment or the current folder."""
    if name not in BUILT_IN and ":" not in name:
        raise unknown("backend", name, [*BUILT_IN, "pkg.module:Class"])
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if name not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        backend: Backend = getattr(import_module(module), attribute)()
    except Exception as error:
        kind = CannotRun if name in BUILT_IN else BadInput
        raise kind(f"cannot load backend {name!r}: {brief(error)}") from error
    if not callable(getattr(backend, "quantize", None)):
        raise BadInput(f"backend {name!r} has no method quantize(x, spec, columnwise)")
    return backend
