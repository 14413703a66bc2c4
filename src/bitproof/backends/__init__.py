"""What is under test. docs/backends.md describes how to write a backend."""

from bitproof.backends.loading import BUILT_IN, load
from bitproof.backends.protocol import Unsupported

__all__ = ["BUILT_IN", "Unsupported", "load"]
