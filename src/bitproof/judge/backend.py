"""A backend on a device, called with NumPy arrays."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bitproof import oracle, quant
from bitproof.backends import Unsupported, load, protocol
from bitproof.backends.loading import for_device, is_installed
from bitproof.backends.protocol import Arithmetic, Capability, offers
from bitproof.backends.spelling import did_you_mean, near_misses
from bitproof.devices import compute_capability
from bitproof.errors import BadInput, CannotRun
from bitproof.formats import Format
from bitproof.judge.arrays import DTYPES, to_numpy, to_torch, torch_dtype
from bitproof.judge.check import Mismatch
from bitproof.judge.findings import Finding, findings_for
from bitproof.oracle import Array, QuantizedArray
from bitproof.oracle.bounds import FLOAT32_BITS, TENSOR_CORE_BITS
from bitproof.oracle.modes import EMULATED, Mode
from bitproof.oracle.tensor_cores import gpu_family
from bitproof.recipes import DelayedScaling, Recipe, Spec, without_details

_PROBE = 128  # the side of a matrix that holds whole tiles under every recipe
_OTHER_PROBE = (160, 288)  # the shape of most inputs of the numerics suite


class BackendUnderTest:
    """`adapter` is the user's object, or a built-in one, with members of `backends.protocol`."""

    def __init__(
        self, name: str, adapter: Any, device: torch.device, findings: Sequence[Finding] = ()
    ) -> None:
        self.name = name
        self.adapter = adapter
        self.device = device
        self.findings = list(findings)  # its known faults
        self.misspelt = near_misses(adapter)
        self.rounds_before_bias = (
            offers(adapter, protocol.HasRoundsBeforeBias) and adapter.rounds_before_bias
        )

    def warnings(self) -> list[str]:
        return [
            f"backend {self.name} does not define {member}. {did_you_mean(member, misspelling)}"
            for member, misspelling in self.misspelt.items()
        ]

    def offers(self, capability: type) -> bool:
        return offers(self.adapter, capability)

    @property
    def quantizes(self) -> bool:
        """Whether it has a quantizer. torch and torch-xla take part without one."""
        return self.offers(protocol.SupportsQuantize)

    def require(self, capability: type[Capability]) -> Capability:
        """The adapter, typed as the protocol. If it lacks that, the case is skipped."""
        if offers(self.adapter, capability):
            return self.adapter
        member = protocol.member_of(capability)
        reason = f"{self.name} has no {member} method"
        if member in self.misspelt:
            reason += f". {did_you_mean(member, self.misspelt[member])}"
        raise Unsupported(reason)

    def define(self, spec: Spec) -> Spec:
        return protocol.define_spec(self.adapter, spec)

    def recipe(self, recipe: Recipe) -> Recipe:
        """The recipe in this backend's definition."""
        w = self.define(recipe.weight)
        try:
            x, dy = self.define(recipe.input), self.define(recipe.grad_output)
        except Unsupported:  # it quantizes only weights
            x = dy = w
        return replace(recipe, input=x, weight=w, grad_output=dy)

    def why_no_spec(self, spec: Spec) -> str | None:
        """Why the backend cannot quantize under a spec, or None if it can.

        It may decline some shapes and dtypes, so one refusal does not settle that.
        """
        reasons = []
        for shape in ((_PROBE, _PROBE), _OTHER_PROBE):
            for dtype in ("bf16", "fp32", "fp16"):
                ones = self.tensor(np.ones(shape, DTYPES[dtype]))
                reason = _refusal(partial(self.quantize_tensor, ones, spec))
                if reason is None:
                    return None
                reasons.append(reason)
        return reasons[0]

    def why_no_recipe(self, recipe: Recipe) -> str | None:
        """A quantizer of weights alone is enough."""
        try:
            own = self.recipe(recipe)
            return self.why_no_spec(own.input) and self.why_no_spec(own.weight)
        except Unsupported as reason:
            return str(reason)

    def why_no_gemm(self, recipe: Recipe) -> str | None:
        """Why the backend has no GEMM for a recipe, on operands that the oracle has quantized."""

        def probe() -> None:
            ones = np.ones((_PROBE, _PROBE), np.float32)
            x, w, _ = self.recipe(recipe).specs
            self.gemm(oracle.quantize(ones, x), oracle.quantize(ones, w), DTYPES["bf16"])

        return _refusal(probe)

    def why_no_layer(self, recipe: Recipe) -> str | None:
        """Why the backend has no layer for a recipe, though it may have the quantizer."""
        if not self.offers(protocol.SupportsLinear):  # it may train through `convert` alone
            return None
        linear = torch.nn.Linear(_PROBE, _PROBE, device=self.device)
        return _refusal(lambda: self.adapter.linear(linear, self.recipe(recipe)))

    def why_no_experts(self, recipe: Recipe) -> str | None:
        return _refusal(
            partial(self.grouped_linear, np.ones((1, _PROBE, _PROBE), np.float32), recipe)
        )

    def why_no_gather(self, recipe: Recipe) -> str | None:
        """Why FSDP2 cannot gather its weights as codes."""
        model = torch.nn.Sequential(torch.nn.Linear(_PROBE, _PROBE, device=self.device))
        return _refusal(
            lambda: self.require(protocol.SupportsConvert).convert(model, recipe, [], True)
        )

    def arithmetic(self, recipe: Recipe | None) -> Arithmetic:
        return protocol.arithmetic_of(self.adapter, recipe, self.device)

    def gemm_mode(self, recipe: Recipe, *, fast: bool = False) -> Mode:
        """What the backend declares of its `gemm`, or with `fast` of its `fast_gemm`."""
        gpu = gpu_family(compute_capability(self.device))
        if self.arithmetic(recipe) != "emulated":
            promotes = not fast and protocol.declared_fast(self.adapter, recipe) is not None
            return Mode("promoted" if promotes else "fast", gpu)
        return self.plain_mode()  # the dequantized operands may go to a GPU's 16-bit unit

    def plain_mode(self) -> Mode:
        """That of a GEMM with no quantized operand."""
        if self.device.type == "cuda":
            gpu = gpu_family(compute_capability(self.device))
            return Mode("emulated", gpu or "a100", reduced_split=True)
        return EMULATED

    def layer_modes(self, recipe: Recipe) -> dict[str, Mode]:
        """The same for "y", "dgrad" and "wgrad" of its layers."""
        fast = protocol.declared_fast(self.adapter, recipe) or ()
        gemms = {"y": "fprop", "dgrad": "dgrad", "wgrad": "wgrad"}
        return {name: self.gemm_mode(recipe, fast=gemm in fast) for name, gemm in gemms.items()}

    def least_bits(self, recipe: Recipe) -> int:
        """The narrowest accumulator that its GEMMs may have."""
        mode = self.gemm_mode(recipe)
        is_wide = mode.accumulation == "emulated" or mode.gpu == "b200"
        return FLOAT32_BITS if is_wide else TENSOR_CORE_BITS

    def tensor(self, x: Array) -> torch.Tensor:
        return to_torch(x, self.device)

    def cast(self, x: Array, fmt: Format, stochastic: bool = False) -> Array:
        return to_numpy(self.require(protocol.SupportsCast).cast(self.tensor(x), fmt, stochastic))

    def quantize_tensor(
        self, x: torch.Tensor, spec: Spec, columnwise: bool = False
    ) -> quant.Quantized:
        adapter = self.require(protocol.SupportsQuantize)
        return adapter.quantize(x, without_details(spec), columnwise)

    def quantize(self, x: Array, spec: Spec, columnwise: bool = False) -> QuantizedArray:
        tensor = self.tensor(x)
        result = from_backend(self.quantize_tensor(tensor, spec, columnwise), spec)
        if to_numpy(tensor).tobytes() != x.tobytes():
            raise Mismatch("quantize changed its input")
        return result

    def dequantize(self, q: QuantizedArray) -> Array:
        return to_numpy(self.require(protocol.SupportsDequantize).dequantize(self._to_backend(q)))

    def hadamard(self, x: Array) -> Array:
        return to_numpy(self.require(protocol.SupportsHadamard).hadamard(self.tensor(x)))

    def swizzle(self, scales: Array) -> Array:
        return to_numpy(self.require(protocol.SupportsSwizzle).swizzle(self.tensor(scales)))

    def transpose_scales(self, scales: Array) -> Array:
        adapter = self.require(protocol.SupportsTransposeScales)
        return to_numpy(adapter.transpose_scales(self.tensor(scales)))

    def delayed(
        self, steps: Iterable[Array], spec: DelayedScaling
    ) -> Iterator[tuple[QuantizedArray, Array, Array]]:
        adapter = self.require(protocol.SupportsDelayed)
        for q, scale, history in adapter.delayed(map(self.tensor, steps), spec):
            yield from_backend(q, spec), to_numpy(scale).reshape(()), to_numpy(history)

    def gemm(
        self, left: QuantizedArray, right: QuantizedArray, dtype: np.dtype, *, fast: bool = False
    ) -> Array:
        a, b = self._to_backend(left), self._to_backend(right)
        if fast:
            adapter = self.require(protocol.SupportsFastGemm)
            return to_numpy(adapter.fast_gemm(a, b, torch_dtype(dtype)))
        return to_numpy(self.require(protocol.SupportsGemm).gemm(a, b, torch_dtype(dtype)))

    def gemm_to_fp8(
        self, left: QuantizedArray, right: QuantizedArray, fmt: Format, scale: float
    ) -> Array:
        a, b = self._to_backend(left), self._to_backend(right)
        factor = self.tensor(np.array(scale, np.float32))
        return to_numpy(self.require(protocol.SupportsGemmToFp8).gemm_to_fp8(a, b, fmt, factor))

    def grouped_linear(self, weight: Array, recipe: Recipe) -> torch.nn.Module:
        return protocol.grouped_linear_of(self.adapter, self.tensor(weight), recipe)

    def _to_backend(self, q: QuantizedArray) -> quant.Quantized:
        scales = {name: self.tensor(np.ascontiguousarray(s)) for name, s in q.scales.items()}
        return quant.Quantized(self.tensor(q.codes), scales, without_details(q.spec), q.shape)


def _refusal(probe: Callable[[], object]) -> str | None:
    """The reason with which a backend declines a probe. A crash is left for the cases to show."""
    try:
        probe()
    except Unsupported as reason:
        return str(reason) or "the backend gave no reason"
    except (Exception, SystemExit):
        return None
    return None


def from_backend(q: quant.Quantized, spec: Spec) -> QuantizedArray:
    """What a backend's `quantize` returned, as arrays."""
    if not isinstance(q, quant.Quantized):
        raise Mismatch(f"quantize returned {type(q).__name__}, expected bitproof.Quantized")
    if set(q.scales) != set(spec.scale_names):
        raise Mismatch(f"the scales are named {list(q.scales)}, expected {list(spec.scale_names)}")
    codes = np.atleast_1d(to_numpy(q.codes))
    codes = codes.reshape(math.prod(codes.shape[:-1]), codes.shape[-1])
    scales = {name: np.atleast_2d(to_numpy(q.scales[name])) for name in spec.scale_names}
    return QuantizedArray(codes, scales, spec, q.matrix_shape)


def open_backends(
    asked: Sequence[str],
    defaults: Sequence[str],
    methods: Sequence[str],
    device: torch.device,
    findings: Sequence[Finding],
    *,
    skip_broken: bool = False,
) -> tuple[list[BackendUnderTest], dict[str, str]]:
    """The backends asked for, or else the defaults that are installed, and why the others are not.

    Each must have one of `methods`, and gets its share of `findings`. One that is installed and
    does not load is an error, unless `skip_broken` is set.
    """
    opened = []
    absent = {}
    for name in asked or for_device(defaults, device.type):
        if name == "torch_xla" and device.type != "xla":
            raise BadInput("the torch_xla backend needs --device xla")
        try:
            # These two have no quantizer, and take part with what they have.
            bare = name == "torch_xla" or (name == "torch" and name in defaults)
            adapter = load(name, ("cast",) if bare else methods, device)
        except CannotRun as error:
            if asked or (is_installed(name) and not skip_broken):
                raise
            absent[name] = str(error)
            continue
        known = findings_for(findings, name, device.type)
        opened.append(BackendUnderTest(name, adapter, device, known))
    return opened, absent
