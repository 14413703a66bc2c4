"""Finds out, once in each process, whether the CPU kernels can run."""

from functools import cache
from importlib import metadata

from packaging.version import Version

from bitproof.errors import brief

MIN_LLVMLITE = "0.50"  # the same as in the extra `kernels` of pyproject.toml


@cache
def why_no_cpu_kernels() -> str | None:
    """The reason why the kernels cannot run here, or None once they are loaded.

    An older llvmlite is there for another package, such as numba, and is never imported.
    """
    try:
        version = metadata.version("llvmlite")
    except metadata.PackageNotFoundError:
        return "llvmlite is not installed"
    try:
        if Version(version).release < Version(MIN_LLVMLITE).release:
            return f"llvmlite {version} is older than {MIN_LLVMLITE}"
        from bitproof.quant.cpu import jit

        jit.run_empty_kernel()
    except Exception as error:  # a native library can fail to load in many ways
        return f"llvmlite {version} does not load: {brief(error)}"
    return None
