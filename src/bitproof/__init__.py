"""Checks that a stack computes FP8 and FP4 training correctly, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bitproof.audit.launch.context import audited
    from bitproof.quant import LayerNormLinear, Linear, Quantized, cast, convert, quantize

__version__ = "0.2.0"
__all__ = ["LayerNormLinear", "Linear", "Quantized", "audited", "cast", "convert", "quantize"]


def __getattr__(name: str) -> object:
    # Lazy, so that the oracle and `bitproof --help` never load torch.
    if name in __all__:
        home = "bitproof.audit.launch.context" if name == "audited" else "bitproof.quant"
        return getattr(import_module(home), name)
    raise AttributeError(f"module 'bitproof' has no attribute {name!r}")
