"""A backend on a device, driven from NumPy."""

import importlib.metadata
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bitproof import backends, oracle, quant
from bitproof.backends import Backend, Unsupported
from bitproof.backends.loading import for_device
from bitproof.errors import BadInput, CannotRun
from bitproof.formats import Format
from bitproof.harness.arrays import to_numpy, to_torch, torch_dtype
from bitproof.harness.check import Mismatch
from bitproof.harness.findings import findings_for
from bitproof.harness.options import SUITES, Suite
from bitproof.harness.report.model import Arithmetic
from bitproof.oracle import Array, Quantized
from bitproof.oracle.bounds import FLOAT32_BITS, TENSOR_CORE_BITS
from bitproof.recipes import DelayedScaling, Recipe, Spec


class Subject:
    def __init__(self, name: str, backend: Backend, device: torch.device) -> None:
        self.name, self.backend, self.device = name, backend, device
        self.rounds_before_bias: bool = getattr(backend, "rounds_before_bias", False)
        try:
            self.findings = findings_for(name, importlib.metadata.version(name), device.type)
        except importlib.metadata.PackageNotFoundError:
            self.findings = []

    def method(self, name: str) -> Callable[..., Any]:
        if not hasattr(self.backend, name):
            raise Unsupported(f"{self.name} has no {name} method")
        return getattr(self.backend, name)

    def define(self, spec: Spec) -> Spec:
        return getattr(self.backend, "define", lambda same: same)(spec)

    def recipe(self, recipe: Recipe) -> Recipe:
        """The recipe in this backend's definition."""
        x, w, dy = (self.define(spec) for spec in recipe.specs)
        return replace(recipe, input=x, weight=w, grad_output=dy)

    def why_not(self, spec: Spec) -> str | None:
        """Why the backend does not offer a spec. A crash is no reason: the cases will show it."""
        try:
            self.backend.quantize(self.tensor(np.ones((128, 128), oracle.BF16)), spec, False)
        except Unsupported as reason:
            return str(reason)
        except Exception:
            return None
        return None

    def unavailable(self, recipe: Recipe) -> str | None:
        try:
            return self.why_not(self.recipe(recipe).input)
        except Unsupported as reason:
            return str(reason)

    def untrainable(self, recipe: Recipe) -> str | None:
        """Why it has no layer for a recipe, though it may have the quantizer."""
        try:
            if linear := getattr(self.backend, "linear", None):  # it may have `convert` alone
                linear(torch.nn.Linear(128, 128, device=self.device), self.recipe(recipe))
        except Unsupported as reason:
            return str(reason)
        except Exception:
            return None
        return None

    def arithmetic(self, recipe: Recipe | None) -> Arithmetic:
        is_native = getattr(self.backend, "is_native", None)
        if is_native is None:
            return "emulated" if self.device.type == "cpu" else "undeclared"
        return "native" if recipe and is_native(recipe, self.device) else "emulated"

    def least_bits(self, recipe: Recipe) -> int:
        """The narrowest accumulator that its GEMMs may have."""
        return FLOAT32_BITS if self.arithmetic(recipe) == "emulated" else TENSOR_CORE_BITS

    def tensor(self, x: Array) -> torch.Tensor:
        return to_torch(x, self.device)

    def cast(self, x: Array, fmt: Format, stochastic: bool = False) -> Array:
        return to_numpy(self.method("cast")(self.tensor(x), fmt, stochastic))

    def quantize(self, x: Array, spec: Spec, columnwise: bool = False) -> Quantized:
        tensor = self.tensor(x)
        q = from_backend(self.method("quantize")(tensor, spec, columnwise), spec)
        if to_numpy(tensor).tobytes() != x.tobytes():
            raise Mismatch("quantize changed its input")
        return q

    def dequantize(self, q: Quantized) -> Array:
        return to_numpy(self.method("dequantize")(self._to_backend(q)))

    def transform(self, name: str, x: Array) -> Array:
        """One of `hadamard`, `swizzle` and `transpose_scales`."""
        return to_numpy(self.method(name)(self.tensor(x)))

    def delayed(
        self, steps: Iterable[Array], spec: DelayedScaling
    ) -> Iterator[tuple[Quantized, Array, Array]]:
        for q, scale, history in self.method("delayed")(map(self.tensor, steps), spec):
            yield from_backend(q, spec), to_numpy(scale).reshape(()), to_numpy(history)

    def gemm(self, left: Quantized, right: Quantized, dtype: np.dtype) -> Array:
        a, b = self._to_backend(left), self._to_backend(right)
        return to_numpy(self.method("gemm")(a, b, torch_dtype(dtype)))

    def _to_backend(self, q: Quantized) -> quant.Quantized:
        scales = {name: self.tensor(np.ascontiguousarray(s)) for name, s in q.scales.items()}
        return quant.Quantized(self.tensor(q.codes), scales, q.spec, q.shape)


def from_backend(q: quant.Quantized, spec: Spec) -> Quantized:
    if not isinstance(q, quant.Quantized):
        raise Mismatch(f"quantize returned {type(q).__name__}, expected bitproof.Quantized")
    if set(q.scales) != set(spec.scale_names):
        raise Mismatch(f"the scales are named {list(q.scales)}, expected {list(spec.scale_names)}")
    codes = np.atleast_1d(to_numpy(q.codes))
    codes = codes.reshape(math.prod(codes.shape[:-1]), codes.shape[-1])
    scales = {name: np.atleast_2d(to_numpy(q.scales[name])) for name in spec.scale_names}
    return Quantized(codes, scales, spec, q.matrix_shape)


def open_subjects(
    names: Iterable[str], device: torch.device, suite: Suite = SUITES["numerics"]
) -> tuple[list[Subject], dict[str, str]]:
    """The backends asked for, or else the suite's own that load, and why the others do not."""
    asked = list(names)
    subjects, absent = [], {}
    for name in asked or for_device(suite.backends, device.type):
        if name == "torch_xla" and device.type != "xla":
            raise BadInput("the torch_xla backend needs --device xla")
        methods = ("cast",) if name == "torch_xla" else suite.methods
        try:
            subjects.append(Subject(name, backends.load(name, methods), device))
        except CannotRun as error:
            if asked:
                raise
            absent[name] = str(error)
    return subjects, absent
