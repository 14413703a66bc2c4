"""Finds out, once in each process, whether the CPU kernels can run."""

from functools import cache
from importlib import metadata

from packaging.version import Version

from bitproof.errors import brief
from bitproof.quant.forking import NO_FORK

MIN_LLVMLITE = "0.50"  # the same as in the extra `kernels` of pyproject.toml


@cache
def why_no_cpu_kernels() -> str | None:
    """The reason why the kernels cannot run here, or None once they are loaded."""
    with NO_FORK:
        return _load()


def _load() -> str | None:
    """An older llvmlite is there for another package, such as numba, and is never imported."""
    try:
        version = metadata.version("llvmlite")
    except metadata.PackageNotFoundError:
        return "llvmlite is not installed"
    try:
        if Version(version).release < Version(MIN_LLVMLITE).release:
            return f"llvmlite {version} is older than {MIN_LLVMLITE}"
        # Every module is imported here, so that no later import can be under way at a fork.
        from bitproof.quant.cpu import jit, matmul, norms, quantizers, strips  # noqa: F401

        jit.run_empty_kernel()
    except Exception as error:  # a native library can fail to load in many ways
        return f"llvmlite {version} does not load: {brief(error)}"
    return None
