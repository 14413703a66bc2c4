"""Judges each call of a linear layer: y, dgrad and wgrad against its high-precision tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.audit import gathered
from bitproof.audit.linear import NORM, is_stock, is_transformer_engine
from bitproof.audit.models import Models
from bitproof.audit.operators import numpy_dtype
from bitproof.audit.passes import Passes
from bitproof.audit.record import Tally
from bitproof.audit.sampling import ELEMENTS, Array, lines, plain, take_rows, unobserved
from bitproof.audit.tracer import Call
from bitproof.audit.transformer_engine import Settings, read_settings
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.ledger import Fault, Ledger, require
from bitproof.judge.products import (
    Product,
    Ran,
    Source,
    check_product,
    expected_product,
    operand_for,
)
from bitproof.judge.rounding import (
    ROUNDOFF,
    Rounding,
    as_rounding,
    is_quantized,
    is_stale,
    should_have_changed,
)
from bitproof.report.model import LayerPrecision, Quantization

# Operators that make a module more than a linear map, by a part of their name.
_NOT_LINEAR = (
    *("relu", "gelu", "silu", "elu", "tanh", "sigmoid", "softmax", "softplus", "hardswish", "mish"),
    *("norm", "mean", "var", "std", "rsqrt", "dropout", "bernoulli", "normal", "randn", "c10d"),
)
# For each result, the two tensors that it is made from. A `T` is the transpose.
_SIDES = {"y": ("x", "w"), "dgrad": ("dy", "wT"), "wgrad": ("dyT", "xT")}
_ROLES = {"x": "input", "w": "weight", "dy": "gradient"}
_HEAVY_LOSS = 0.5  # of a tensor's norm, to underflow and saturation
_NOTABLE_LOSS = 0.1


@dataclass
class Sampled:
    """What is kept of one call. Its size grows with the number of tokens, and not of weights."""

    sources: dict[str, Source] = field(default_factory=dict)
    gemms: list[Ran] = field(default_factory=list)  # of the pass that is running
    engine: Settings | None = None
    transposed: bool = False  # the weight is stored as [in, out]
    judged: bool = False  # its forward pass was that of a linear layer
    differentiated: bool = False  # a backward pass has built a graph of its own on this call


@dataclass
class _Known:
    """What is kept of one layer from call to call."""

    linear: bool = False  # a call has matched a linear map, so later ones must
    # For y and dgrad, by step: the weight's sample, and the operands that may have been made of
    # it. Only the first step and the last two are kept.
    weights: dict[str, dict[int, tuple[Array, list[Array]]]] = field(default_factory=dict)
    heavy_losses: dict[str, list[bool]] = field(default_factory=dict)  # by role, in each step
    step: dict[str, int] = field(default_factory=dict)


class Layers:
    def __init__(self, ledger: Ledger, tally: Tally, models: Models, passes: Passes) -> None:
        self.ledger = ledger
        self.tally = tally
        self.models = models
        self.passes = passes
        self._known: dict[str, _Known] = {}

    def forward(self, call: Call, x: Tensor, y: Tensor, *, alone: bool) -> None:
        module, linear = call.module, call.linear
        assert linear
        kept: Sampled = call.kept or Sampled()
        call.kept = kept
        name = self.models.name(module)
        weight = linear.weight(module)
        inputs, outputs = plain(x), plain(y)
        if not x.is_floating_point() or not x.numel():
            return
        if inputs is None or outputs is None:
            self.ledger.cannot_see("layers on tensor subclasses, as under tensor parallelism", name)
            return
        sizes = (*y.shape[-1:], *x.shape[-1:])
        if x.shape[:-1] != y.shape[:-1] or weight.shape not in (sizes, sizes[::-1]):
            self._not_linear(name, module)
            return
        kept.transposed = weight.shape != sizes or type(module).__name__ == "Conv1D"
        kept.engine = read_settings(module) if is_transformer_engine(module) else None
        quantizes = bool(kept.engine and kept.engine.elements) or any(
            is_quantized(elements[0]) for gemm in kept.gemms for elements in gemm.elements
        )
        if not self._sample_weight(call, name, amax=quantizes):
            return
        inputs = _normalized(module, inputs) if linear.normed else inputs
        kept.sources |= _sample("x", inputs, amax=quantizes)
        bias = plain(linear.bias(module))
        bias = bias if bias is not None and bias.shape == sizes[:1] else None
        offset = None if bias is None else take_rows(bias)
        self._judge_forward(
            call, name, _crossings(outputs), offset, alone=alone, quantizes=quantizes
        )
        kept.gemms = []

    def _sample_weight(self, call: Call, name: str, *, amax: bool) -> bool:
        assert call.linear
        kept: Sampled = call.kept
        weight = call.linear.weight(call.module)
        if (values := plain(weight)) is not None:
            with unobserved():
                matrix = values.t() if kept.transposed else values
            kept.sources |= _sample("w", matrix, amax=amax)
            return True
        if (read := gathered.read(call.module, weight)) is None:
            self.ledger.cannot_see("layers whose weight is of an unknown kind", name)
            return False
        kept.sources |= dict(zip(("w", "wT"), read, strict=True))
        if slot := self.models.slot(call.module, call.linear.weight_name):
            shard = slot.tensor()
            assert shard is not None
            if weight.requires_grad and self.passes.follows(shard):
                trace = self.passes.trace(shard)
                if trace.read is None:
                    trace.read = read[0].rows[:, lines(weight.shape[1])].ravel().astype(np.float64)
                    trace.read_element = read[0].element
            rounding, finding = gathered.against_shard(weight, read[0], shard)
            self._note_rounding(name, "w", read[0].element, rounding)
            if finding:
                with self.ledger.case("weights", self.models.slot_name(slot)) as check:
                    check.findings.add(finding)
        return True

    def _judge_forward(
        self, call: Call, name: str, y: Array, bias: Array | None, *, alone: bool, quantizes: bool
    ) -> None:
        kept: Sampled = call.kept
        module = call.module
        known = self._known.setdefault(name, _Known())
        if (want := self._expected(kept, "y")) is None:
            return
        if kept.engine and kept.engine.parallel:
            self.ledger.cannot_see("layers on tensor subclasses, as under tensor parallelism", name)
            return
        if bias is not None and not alone and _holds("y", y, want, None):
            bias = None  # the layer returns its bias, for the caller to add
        is_plain = not any(part in op for op in call.operators for part in _NOT_LINEAR)
        rounded = "rounded" in want.elements or "int8" in want.elements
        must = is_stock(module) or kept.engine or (quantizes and not rounded) or known.linear
        if not (must and (is_plain or call.linear.normed)):  # type: ignore[union-attr]
            if not _holds("y", y, want, bias):
                self._not_linear(name, module)
                return
            known.linear |= not want.is_blind
        kept.judged = True
        self._note_precision(call, name, "y", want)
        with self.ledger.case("layer", name) as check:
            self._check_fresh(check, known, kept, "y")
            self._check(check, name, "y", y, want, bias)

    def gradient(self, call: Call, role: str, grad: Tensor | None) -> None:
        kept: Sampled | None = call.kept
        if not (kept and kept.judged and call.linear):
            return
        name = self.models.name(call.module)
        values = plain(grad)
        if role == "dy" and kept.differentiated:  # that graph adds terms that are not in dy
            self.ledger.cannot_see("the second derivatives of these layers", name)
            kept.judged = False
            return
        if role == "dy":
            kept.differentiated = torch.is_grad_enabled()
            kept.gemms = []
            kept.sources = {key: s for key, s in kept.sources.items() if not key.startswith("dy")}
            if values is not None:
                kept.sources |= _sample("dy", values, amax=kept.sources["x"].amax is not None)
            if kept.engine:
                kept.engine = read_settings(call.module, kept.engine)
            return
        if (role == "dgrad" and call.linear.normed) or not (want := self._expected(kept, role)):
            return
        self._note_precision(call, name, role, want)
        weight = call.linear.weight(call.module)
        if role == "wgrad" and (grad is None or hasattr(weight, "grad_added_to_main_grad")):
            estimate = want.value.T if kept.transposed else want.value
            self.passes.add_fused(weight, estimate.ravel(), want.norm_slack)
        elif values is not None:
            got = _crossings(values)
            with self.ledger.case("layer", name) as check:
                if role == "dgrad":
                    self._check_fresh(check, self._known[name], kept, role)
                turned = role == "wgrad" and kept.transposed
                self._check(check, name, role, got.T if turned else got, want, None)

    def _expected(self, kept: Sampled, role: str) -> Product | None:
        """None if the layer's tensors are not finite, as when a loss scale overflows."""
        sources = []
        for key in _SIDES[role]:
            source = kept.sources.get(key)
            if not (source and np.isfinite(source.rows).all() and np.isfinite(source.amax or 0)):
                return None
            sources.append(_with_precision(source, key.removesuffix("T"), kept))
        return expected_product(sources[0], sources[1], kept.gemms)

    def _check(
        self, check: Check, name: str, role: str, got: Array, want: Product, bias: Array | None
    ) -> None:
        if got.dtype == np.float16 and not np.isfinite(got).all():
            return  # under a loss scale, that is how fp16 finds its range
        check_product(check, role, got, want, bias)
        if want.is_blind and want.value.any():
            self.ledger.cannot_see("layers whose precision could explain a result of zeros", name)
        for key, rounding in zip(_SIDES[role], want.roundings or (), strict=False):
            if key in _ROLES:
                self._check_range(check, name, _ROLES[key], rounding)

    def _check_fresh(self, check: Check, known: _Known, kept: Sampled, role: str) -> None:
        source = kept.sources[_SIDES[role][1]]
        operands = [
            (used, gemm.elements[1])
            for gemm in kept.gemms
            if (used := operand_for(source, gemm, 1)) is not None
        ]
        step = self.ledger.step
        earlier = {at: seen for at, seen in known.weights.get(role, {}).items() if at != step}
        earlier = {at: earlier[at] for at in (max(earlier), min(earlier))} if earlier else {}
        known.weights[role] = earlier | {step: (source.rows, [used for used, _ in operands])}
        for at, (rows, then) in earlier.items():
            for used, elements in operands if rows.shape == source.rows.shape else ():
                same = any(np.array_equal(used, old) for old in then)
                stale = any(is_stale(used, source.rows, rows, e) for e in elements) or (
                    same
                    and should_have_changed(used, source.rows, rows, _fit(used, rows, elements))
                )
                problem = f"is computed with the weight of step {at}: a copy was not refreshed"
                require(check, "the weight is the updated one", not stale, f"{role} {problem}")

    def _check_range(self, check: Check, name: str, role: str, rounding: Rounding) -> None:
        """Delayed scaling starts with a scale of 1, so only a loss that stays is a fault."""
        known = self._known[name]
        losses = known.heavy_losses.setdefault(role, [])
        if known.step.get(role) != self.ledger.step:
            known.step[role] = self.ledger.step
            losses[2:] = []
            losses.append(rounding.out_of_range > _HEAVY_LOSS)
        if rounding.out_of_range > _NOTABLE_LOSS:
            text = f"underflow and saturation take over a tenth of the {role} of these layers"
            self.ledger.warn(text, name)
        if losses == [True, True]:
            how = "saturation" if rounding.saturation > rounding.underflow else "underflow"
            problem = f"{how} takes most of its {role}, step after step: its scale is wrong"
            fault = Fault(problem, rank=self.ledger.rank, steps_ago=1)
            require(check, f"the range of the {role}", False, fault)

    def _note_precision(self, call: Call, name: str, role: str, want: Product) -> None:
        assert call.linear
        kept: Sampled = call.kept
        layer = self.tally.layers.setdefault(name, LayerPrecision())
        layer.gemms[role] = precision_name(*want.elements)
        for key, element, rounding in zip(
            _SIDES[role], want.elements, want.roundings or (), strict=False
        ):
            if key in _ROLES and rounding.error:
                self._note_rounding(name, key, element, rounding)
        if kept.engine:
            left, right = (kept.sources[key] for key in _SIDES[role])
            flops = 2 * left.length * right.length * left.rows.shape[1]
            self.tally.count_flops(layer.gemms[role], flops)
        if role == "y" and (slot := self.models.slot(call.module, call.linear.weight_name)):
            size = call.linear.weight(call.module).numel()
            self.tally.weights[self.models.slot_name(slot)] = want.elements[1], size

    def _note_rounding(self, name: str, key: str, element: str, rounding: Rounding | None) -> None:
        if rounding and is_quantized(element):
            roles = self.tally.layers.setdefault(name, LayerPrecision()).roles
            new = Quantization(
                error=rounding.error, underflow=rounding.underflow, saturation=rounding.saturation
            )
            roles[_ROLES[key]] = new.worst(roles.get(_ROLES[key], new))

    def _not_linear(self, name: str, module: nn.Module) -> None:
        if name not in self.tally.layers:
            self.ledger.cannot_see("modules with one matrix that are not plain linear layers", name)


def precision_name(left: str, right: str) -> str:
    """One name for a GEMM, whichever operand comes first."""
    return " x ".join(sorted({left, right}))


def _with_precision(source: Source, key: str, kept: Sampled) -> Source:
    """If no GEMM is matched, each side may have been rounded to the coarsest format in sight."""
    if kept.engine and kept.engine.elements:
        return replace(source, element=kept.engine.elements[key], scale=kept.engine.scales.get(key))
    seen = [elements[0] for gemm in kept.gemms for elements in gemm.elements]
    return replace(source, element=max([source.element, *seen], key=ROUNDOFF.__getitem__))


def _fit(used: Array, rows: Array, elements: Sequence[str]) -> str:
    """Of the formats that an operand may have, the finest that it is a rounding to."""
    return next((element for element in elements if as_rounding(rows, used, element)), elements[-1])


def _holds(role: str, got: Array, want: Product, bias: Array | None) -> bool:
    try:
        check_product(Check(), role, got, want, bias)
    except Mismatch:
        return False
    return True


def _sample(key: str, tensor: Tensor, *, amax: bool) -> dict[str, Source]:
    """The sampled rows and columns of a tensor, with its leading dimensions flattened."""
    with unobserved():
        matrix = tensor.reshape(-1, tensor.shape[-1])
        largest = max(abs(end.item()) for end in matrix.aminmax()) if amax else None
        sides = {key: matrix, f"{key}T": matrix.t()}
    element = ELEMENTS[tensor.dtype]
    return {name: Source(take_rows(m), len(m), element, largest) for name, m in sides.items()}


def _crossings(tensor: Tensor) -> Array:
    with unobserved():
        matrix = tensor.reshape(-1, tensor.shape[-1])
    return take_rows(matrix)[:, lines(matrix.shape[1])].astype(numpy_dtype(tensor.dtype))


def _normalized(module: Any, x: Tensor) -> Tensor:
    """What the GEMM of a LayerNormLinear takes as its input."""
    gamma, beta = (plain(getattr(module, name, None)) for name in NORM)
    assert gamma is not None
    with unobserved(), torch.autocast(x.device.type, enabled=False):
        gamma = gamma.float() + bool(module.zero_centered_gamma)
        if module.normalization == "RMSNorm":
            return F.rms_norm(x.float(), gamma.shape, gamma, module.eps)
        beta = None if beta is None else beta.float()
        return F.layer_norm(x.float(), gamma.shape, gamma, beta, module.eps)
