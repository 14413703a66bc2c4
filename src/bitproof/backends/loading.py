"""Turns a `--backend` argument into an instance. Importing this module loads no torch."""

import importlib.metadata
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from bitproof.backends.spelling import did_you_mean, near_misses
from bitproof.errors import BadInput, CannotRun, brief, unknown

if TYPE_CHECKING:
    import torch

# Each is named after the package that it drives, so that reports can give that package's version.
BUILT_IN = {
    "bitproof": "bitproof.backends.runtime:Runtime",
    "torchao": "bitproof.backends.torchao:TorchAO",
    "torch": "bitproof.backends.torch:StockTorch",
    "transformer_engine": "bitproof.backends.transformer_engine:TransformerEngine",
    "torch_xla": "bitproof.backends.torch_xla:TorchXLA",
    "compressed_tensors": "bitproof.backends.exporters.compressed_tensors:CompressedTensors",
    "modelopt": "bitproof.backends.exporters.modelopt:ModelOpt",
    "transformers": "bitproof.backends.exporters.transformers:Transformers",
}
DISTRIBUTIONS = {"modelopt": "nvidia-modelopt"}  # where pip knows the package by another name


def for_device(names: Sequence[str], device: str) -> list[str]:
    """Of a suite's default backends, those that belong on this type of device."""
    if device == "xla":  # torch-xla takes the place of the other third parties
        return list(dict.fromkeys(name if name == "bitproof" else "torch_xla" for name in names))
    return [name for name in names if name != "transformer_engine" or device == "cuda"]


def is_installed(name: str) -> bool:
    """Whether the package of a built-in backend is there, even if it is too broken to import."""
    return any(importlib.metadata.distributions(name=name)) or find_spec(name) is not None


def load(
    name: str, methods: Sequence[str] = ("quantize",), device: "torch.device | str" = "cpu"
) -> Any:
    """A built-in backend, or `pkg.module:Class` from the environment or the current folder.

    It must have one of `methods`. For gradient clipping, a function may stand in for a class.
    A constructor that has a parameter named `device` is given the `torch.device` of the run.
    """
    import torch

    device = torch.device(device)
    if name not in BUILT_IN and ":" not in name:
        raise unknown("backend", name, [*BUILT_IN, "pkg.module:Class"])
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if name not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with quiet_imports():
            found = getattr(import_module(module), attribute)
        if "clip_grad_norm" in methods and not inspect.isclass(found):
            backend = _clipper(found)
        else:
            backend = found(device=device) if _takes(found, "device") else found()
    except (Exception, SystemExit) as error:
        kind = CannotRun if name in BUILT_IN else BadInput
        raise kind(f"cannot load backend {name!r}: {brief(error)}") from error
    if not any(callable(getattr(backend, method, None)) for method in methods):
        misspelt = near_misses(backend)
        hints = [did_you_mean(method, misspelt[method]) for method in methods if method in misspelt]
        raise BadInput(
            ". ".join([f"backend {name!r} has no method {' or '.join(methods)}", *hints])
        )
    return backend


@contextmanager
def quiet_imports() -> Iterator[None]:
    """On import, torchao logs a warning for each GPU library that it cannot load."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except ValueError:  # compiled code may have no signature
        return False


def _clipper(function: Callable[..., Any]) -> SimpleNamespace:
    member = "fsdp2_clip_grad_norm" if _takes(function, "fsdp_group") else "clip_grad_norm"
    return SimpleNamespace(**{member: function})
