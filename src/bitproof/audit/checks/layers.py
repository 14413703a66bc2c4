"""`layer/MODULE`: y, dgrad and wgrad of a linear layer follow from its high-precision tensors."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from bitproof.audit.checks import products
from bitproof.audit.checks.laws.operators import check_applied, stray_factor
from bitproof.audit.checks.ledger import Fault, Ledger, case_id
from bitproof.audit.checks.products import Expected, Ran, Side, check_product, side_of
from bitproof.audit.checks.rounding import (
    ROUNDOFF,
    Rounding,
    format_of,
    is_quantized,
    is_stale,
    precision_name,
    should_have_changed,
)
from bitproof.audit.checks.rows import decoded, has_own_scale
from bitproof.audit.events import (
    Array,
    BiasGradient,
    Candidate,
    Cast,
    LayerCalled,
    LayerResult,
    Rows,
    Summand,
    Summed,
)
from bitproof.audit.events.laws import Applied
from bitproof.formats import ELEMENT_FORMATS
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import times
from bitproof.report.model import LayerPrecision, Quantization

# For each result, the two tensors that it is made from, and the one whose gradient it is.
_SIDES = {"y": ("input", "weight"), "dgrad": ("gradient", "weight"), "wgrad": ("gradient", "input")}
_OF = {"dgrad": "input", "wgrad": "weight"}
_HEAVY_LOSS = 0.5  # of a tensor's norm, to underflow and saturation
_NOTABLE_LOSS = 0.1
_STEADY = 512  # columns of a weight that are kept from step to step
_CLIPPED = 0.1  # the share of a gradient that a straight-through estimator may zero unexplained


@dataclass
class _Known:
    """What is kept of one layer from call to call."""

    linear: dict[int, bool] = field(default_factory=dict)  # for its latest calls, if y was linear
    formats: dict[str, str] = field(default_factory=dict)  # that each tensor was quantized to
    rms: dict[str, float] = field(default_factory=dict)
    # For y and dgrad, by step: the weight's rows, and the operands that may have been made of
    # them. Only the first step and the last two are kept.
    weights: dict[str, dict[int, tuple[Array, list[Array]]]] = field(default_factory=dict)
    # For each side of each result, and for the last two steps: the most that a call lost of it.
    losses: dict[tuple[str, str], dict[int, float]] = field(default_factory=dict)
    blind: dict[str, str | None] = field(default_factory=dict)  # why a result was never judged
    applied: Applied | None = None  # the last Function in it that was given its weight

    def note_linear(self, call: int) -> None:
        self.linear = dict(list(self.linear.items())[-7:]) | {call: True}


class LayerChecks:
    def __init__(self, ledger: Ledger, add_up: Callable[[Summand], None]) -> None:
        """`add_up` takes this rank's part of a result that several ranks make together."""
        self.ledger = ledger
        self._add_up = add_up
        self._known: dict[str, _Known] = defaultdict(_Known)

    def called(self, event: LayerCalled) -> None:
        layer = event.layer
        self.ledger.tally.linear[layer.weight.name] = layer.weight.size
        self.ledger.concerns("product", [layer.weight], case_id("layer", layer.name))

    def applied(self, event: Applied) -> None:
        """In a layer, the rest of the forward pass may undo a Function's factor."""
        if event.in_layer:
            self._known[event.label].applied = event
        else:
            check_applied(self.ledger, event)

    def result(self, event: LayerResult) -> None:
        name, role = event.layer.name, event.role
        known = self._known[name]
        if role != "y" and not known.linear.get(event.call):
            return
        event, left, right = _settled(event)
        if not (np.isfinite(left.rows).all() and np.isfinite(right.rows).all()):
            return  # `finite` names what made them so
        gemms = [ran for c in event.candidates if (ran := self._as_ran(event, c, left, right))]
        self._learn_formats(event, gemms, (left, right))
        left, right = (
            replace(side, element=self._element(event, tensor, side))
            for side, tensor in zip((left, right), _SIDES[role], strict=True)
        )
        with self.ledger.case("layer", name) as check:
            self._check_fresh(known, event, right.element)
            want = products.expected_product(left, right, gemms)
            if event.summed:
                self._take_part(event, event.summed, want)
                return
            overflowed = event.result.dtype == np.float16 and not np.isfinite(event.result).all()
            if overflowed or not math.isfinite(left.amax + right.amax):
                return  # under a loss scale, that is how fp16 finds its range
            if self._compare(check, event, want, gemms, (left, right)):
                self._note_precision(event, want)
                self._conclude(check, event, want)

    def _take_part(self, event: LayerResult, summed: Summed, want: Expected) -> None:
        name, role = event.layer.name, event.role
        if role == "y":
            self._known[name].note_linear(event.call)
        self._note_precision(event, want)
        _check_own_scales(role, want)
        for tensor, rounding in zip(_SIDES[role], want.roundings or (), strict=False):
            self._check_range(name, role, tensor, rounding)
        values = want.value, event.result, want.norm_slack, event.bias, event.bias_returned
        self.ledger.hand_over("layer", name)
        self._add_up(Summand(name, role, summed, *values))

    def cast(self, event: Cast) -> None:
        """This judges the operands of a module that is no single linear layer, such as an MLP."""
        side, codes = side_of(event.source), decoded(event.codes)
        if not (np.isfinite(side.rows).all() and math.isfinite(side.amax) and side.rows.any()):
            return
        tensor = "gradient" if event.in_backward else "input"
        with self.ledger.case("layer", event.site, "casts") as check:
            rounding = products.check_cast(check, side, codes, event.codes.element)
            if not self._check_range(event.site, f"cast {event.number}", tensor, rounding):
                check.covers.add("values")

    def bias_gradient(self, event: BiasGradient) -> None:
        known = self._known[event.layer.name]
        got, want, norms = (a.astype(np.float64) for a in (event.result, event.sums, event.norms))
        if not (known.linear.get(event.call) and np.isfinite(got + norms).all()):
            return
        # A quantized layer may sum its rounded gradient, whose format need not have shown yet.
        elements = ["e5m2", *known.formats.values()] if known.formats else ["bf16"]
        unit = max(ROUNDOFF[element] for element in elements)
        error, size = float(np.linalg.norm(got - want)), float(np.linalg.norm(want))
        limit = (unit + ROUNDOFF["bf16"]) * (size + np.linalg.norm(norms))
        limit += math.sqrt(got.size) * float(ml_dtypes.finfo(event.result.dtype).smallest_subnormal)
        with self.ledger.case("layer", event.layer.name) as check:
            check.measure("bias gradient, norm of the error", error, limit)
            if error > limit:
                raise Mismatch(f"the bias gradient is off by {error / (size or error):.1%}")

    def conclude(self) -> None:
        """List the results that were never judged, of layers that otherwise were."""
        for name, known in self._known.items():
            for role, reason in known.blind.items():
                if reason:
                    self.ledger.skip("layer", name, reason, "" if role == "y" else role)
                elif role != "y":
                    self.ledger.drop("layer", name, role)

    def formats(self, layer: str) -> dict[str, str]:
        return self._known[layer].formats

    def _as_ran(self, event: LayerResult, gemm: Candidate, *sides: Side) -> Ran | None:
        """Its operands without their padding along K, and the formats that each may have."""
        operands, elements = [], []
        for rows, side, tensor in zip(
            (gemm.left, gemm.right), sides, _SIDES[event.role], strict=True
        ):
            count, depth = side.rows.shape
            if rows.element not in ROUNDOFF or rows.depth < depth:
                return None
            values = decoded(rows)[:count]
            if values[:, depth:].any():
                return None
            operands.append(values[:, :depth])
            elements.append(self._possible(event, rows, operands[-1], side, tensor))
        return Ran((operands[0], operands[1]), (elements[0], elements[1]), gemm)

    def _possible(
        self, event: LayerResult, rows: Rows, values: Array, side: Side, tensor: str
    ) -> list[str]:
        """An emulated GEMM multiplies floats, so its format shows only in their values."""
        if is_quantized(rows.element) or is_quantized(side.element):
            return [rows.element if is_quantized(rows.element) else side.element]
        if np.array_equal(values, side.rows.astype(rows.values.dtype).astype(np.float32)):
            return [rows.element]
        shown = format_of(values) if format_of(side.rows) is None else None
        # A copy that was scaled along the other axis shows nothing, but its transpose did.
        found = [shown, self._known[event.layer.name].formats.get(tensor), rows.element]
        found += [] if event.layer.stock else ["int8"]
        return [element for element in dict.fromkeys(found) if element]

    def _learn_formats(
        self, event: LayerResult, gemms: list[Ran], sides: tuple[Side, Side]
    ) -> None:
        known = self._known[event.layer.name]
        for i, (tensor, source) in enumerate(
            zip(_SIDES[event.role], (event.left, event.right), strict=True)
        ):
            shown: list[str | None] = [sides[i].element, *(gemm.elements[i][0] for gemm in gemms)]
            if not gemms:  # a padded or rotated operand still has a format
                shown += [
                    own if is_quantized(own := rows.element) else format_of(decoded(rows))
                    for rows in event.other_operands
                    if rows.element in ROUNDOFF
                ]
            if element := next((e for e in shown if e in (*ELEMENT_FORMATS, "rounded")), None):
                known.formats[tensor] = element
            if source.size is not None:
                known.rms[tensor] = float(source.size[1])

    def _element(self, event: LayerResult, tensor: str, side: Side) -> str:
        """For when no GEMM is matched. Nothing shows how a hidden kernel rounds a gradient."""
        formats = self._known[event.layer.name].formats
        if tensor == "gradient" and tensor not in formats and formats and not event.candidates:
            return max([*formats.values(), "e5m2"], key=ROUNDOFF.__getitem__)
        return formats.get(tensor, side.element)

    def _compare(
        self,
        check: Check,
        event: LayerResult,
        want: Expected,
        gemms: list[Ran],
        sides: tuple[Side, Side],
    ) -> bool:
        """Raises if the result is wrong. False if the layer is shown to be no linear map."""
        known, role = self._known[event.layer.name], event.role
        excused = self._clipped(event, want)
        tried = [(want, event.bias), *[(want, None)] * event.bias_returned]
        holds = next((pair for pair in tried if _holds(event, *pair, excused)), None)
        if not holds and (wider := products.on_tensor_cores(want, event.result.dtype)):
            holds = next(((wider, b) for _, b in tried if _holds(event, wider, b, excused)), None)
        is_hidden = not (gemms or event.other_operands or event.layer.stock)
        if not holds and is_hidden:
            left, right = map(products.as_fp8, sides, _SIDES[role])
            coarse = products.expected_product(left, right)
            holds = next(((coarse, b) for _, b in tried if _holds(event, coarse, b, None)), None)
        if role == "y":
            known.note_linear(event.call)
        if holds:
            check_product(check, role, event.result, *holds, excused)
            return True
        if reason := self._why_not_linear(event, want):
            _check_own_scales(role, want)
            if role == "y" and known.applied and (problem := stray_factor(known.applied)):
                self.ledger.doubt("layer", event.layer.name, problem)
            known.linear[event.call] = role != "y" or event.exchanged
            known.blind.setdefault(role, reason)
            return False
        _check_underflow(role, gemms, sides)
        check_product(check, role, event.result, want, event.bias, excused)
        raise AssertionError("a result that held no comparison has passed one")

    def _clipped(self, event: LayerResult, want: Expected) -> Array | None:
        """The gradient of a quantizer may be zero where it clips, and anything at its amax."""
        known, tensor = self._known[event.layer.name], _OF.get(event.role)
        if tensor not in known.formats or event.layer.stock:
            return None
        if event.differentiated is not None:
            return np.abs(event.differentiated.astype(np.float64)) > known.rms.get(tensor, np.inf)
        zeroed = (event.result == 0) & (want.value != 0)
        return zeroed if zeroed.mean() <= _CLIPPED else None

    def _why_not_linear(self, event: LayerResult, want: Expected) -> str | None:
        """For a result that is not the product: what shows that it is not meant to be."""
        if event.exchanged:
            return f"its {event.role} is made together with other ranks"
        if event.role != "y" or event.layer.stock or event.layer.declared:
            return None
        before = want.value + (0 if event.bias is None else event.bias.astype(np.float64))
        for name, activation in products.ACTIVATIONS.items():
            after = activation(before)
            size = np.linalg.norm(after)
            limit = want.norm_slack + 2 * ROUNDOFF["bf16"] * (size + np.linalg.norm(before))
            error = np.linalg.norm(event.result.astype(np.float64) - after)
            # Small values pass through some activations almost as they are.
            shows = limit < min(size, np.linalg.norm(after - before)) / 2
            if error <= limit and (name in event.nonlinear or shows):
                return f"it ends in {name}, so only its GEMMs are judged"
        quantizes = any(
            e in ELEMENT_FORMATS for e in self._known[event.layer.name].formats.values()
        )
        ends_in_one = len(event.nonlinear) == 1 and event.nonlinear[0] in products.ACTIVATIONS
        if event.nonlinear and not (quantizes and ends_in_one and want.roundings):
            return f"it applies {event.nonlinear[0]}, so only its GEMMs are judged"
        return None if quantizes else "it is no plain linear map, so only its GEMMs are judged"

    def _conclude(self, check: Check, event: LayerResult, want: Expected) -> None:
        name, role = event.layer.name, event.role
        known = self._known[name]
        lost = [
            self._check_range(name, role, tensor, rounding)
            for tensor, rounding in zip(_SIDES[role], want.roundings or (), strict=False)
        ]
        if any(lost):
            known.blind.setdefault(role, f"most of what its {role} is made from is out of range")
        elif not want.is_blind:
            check.covers |= {"values"} if role == "y" else set()
            known.blind[role] = None
        elif want.value.any():
            known.blind.setdefault(role, f"its precision could explain a {role} of zeros")

    def _check_fresh(self, known: _Known, event: LayerResult, element: str) -> None:
        if event.steady is None:
            return
        now = decoded(event.steady)[:, :_STEADY].copy()
        width, role, step = now.shape[1], event.role, self.ledger.step
        operands = [
            (decoded(gemm.steady)[:, :width].copy(), gemm.steady.element)
            for gemm in event.candidates
            if gemm.steady and gemm.steady.depth >= width and gemm.steady.element in ROUNDOFF
        ]
        earlier = {at: seen for at, seen in known.weights.get(role, {}).items() if at != step}
        earlier = {at: earlier[at] for at in (max(earlier), min(earlier))} if earlier else {}
        known.weights[role] = earlier | {step: (now, [used for used, _ in operands])}
        if any(np.array_equal(used, now) for used, _ in operands):
            return
        for at, (old, then) in earlier.items():
            for used, stored in operands if old.shape == now.shape else ():
                own = max(stored, element, key=ROUNDOFF.__getitem__)
                unchanged = any(np.array_equal(used, other) for other in then)
                if is_stale(used, now, old, own) or (
                    unchanged and should_have_changed(used, now, old, own)
                ):
                    problem = f"is computed with the weight of step {at}: a copy was not refreshed"
                    raise Mismatch(f"{role} {problem}")

    def _check_range(self, name: str, role: str, tensor: str, rounding: Rounding) -> bool:
        """Whether most of it is lost. Delayed scaling starts so, so only a lasting loss counts."""
        step = self.ledger.step
        steps = self._known[name].losses.setdefault((role, tensor), {})
        lost, before = rounding.out_of_range, steps.get(step - 1, 0)
        steps[step], heavy = max(lost, steps.get(step, 0)), lost > _HEAVY_LOSS
        for old in [at for at in steps if at < step - 1]:
            del steps[old]
        if min(lost, before) > _NOTABLE_LOSS:
            self.ledger.warn("range-loss", name)
        if min(lost, before) > _HEAVY_LOSS:
            how = "saturation" if rounding.saturation > rounding.underflow else "underflow"
            problem = f"{how} takes most of its {tensor}, step after step: its scale is wrong"
            raise Fault(problem, rank=self.ledger.rank, step=step - 1)
        return heavy

    def _note_precision(self, event: LayerResult, want: Expected) -> None:
        tally, name = self.ledger.tally, event.layer.name
        layer = tally.layers.setdefault(name, LayerPrecision())
        # Few or regular values can hide a format, so the call that shows the most of it counts.
        found = precision_name(*want.elements)
        layer.gemms[event.role] = max(layer.gemms.get(event.role, found), found, key=_evidence)
        for tensor, element, rounding in zip(
            _SIDES[event.role], want.elements, want.roundings or (), strict=False
        ):
            if event.role == "y" or tensor == "gradient":
                note_rounding(self.ledger, name, tensor, element, rounding)
        if event.role == "y":
            tally.weights[event.layer.weight.name] = want.elements[1], event.layer.weight.size


def note_rounding(ledger: Ledger, name: str, tensor: str, element: str, found: Rounding) -> None:
    if found.error and is_quantized(element):
        roles = ledger.tally.layers.setdefault(name, LayerPrecision()).roles
        new = Quantization(
            error=found.error, underflow=found.underflow, saturation=found.saturation
        )
        roles[tensor] = new.worst(roles.get(tensor, new))


def _settled(event: LayerResult) -> tuple[LayerResult, Side, Side]:
    """Rows that were read in backward count only if the tensor had not changed since forward."""
    right, count = side_of(event.right), len(event.right.rows.values)
    if event.right.later:
        later = side_of(event.right, event.right.later)
        if np.array_equal(later.rows[:count], right.rows):
            return event, side_of(event.left), later
    kept = None if event.differentiated is None else event.differentiated[:, :count]
    event = replace(event, result=event.result[:, :count], differentiated=kept)
    return event, side_of(event.left), right


def _holds(event: LayerResult, want: Expected, bias: Array | None, excused: Array | None) -> bool:
    try:
        check_product(Check(), event.role, event.result, want, bias, excused)
    except Mismatch:
        return False
    return True


def _evidence(precision: str) -> tuple[int, float]:
    quantized = [element for element in precision.split(" x ") if is_quantized(element)]
    every = len(quantized) == len(precision.split(" x "))
    return every + bool(quantized), -max(map(ROUNDOFF.__getitem__, quantized), default=0)


def _check_own_scales(role: str, want: Expected) -> None:
    """Whatever a layer does with a product, scales that it gives the GEMM must decode the codes."""
    if not (want.ran and want.roundings):
        return
    gemm = want.ran.candidate
    gain = 1 / math.prod(float(np.median(rounding.scale)) for rounding in want.roundings)
    if has_own_scale(gemm.left) and has_own_scale(gemm.right) and abs(gain - 1) > 0.25:
        cause = "a scale that decodes is not the one that encoded"
        raise Mismatch(f"the GEMM of its {role} is {times(gain)}: {cause}")


def _check_underflow(role: str, gemms: list[Ran], sides: tuple[Side, Side]) -> None:
    """Name the cause of a wrong result, if an operand is mostly zero where its source is not."""
    for gemm in gemms[:1] if len(gemms) == 1 or role == "y" else ():
        for operand, side, tensor in zip(gemm.operands, sides, _SIDES[role], strict=True):
            if np.linalg.norm(side.rows * (operand == 0)) > 0.9 * np.linalg.norm(side.rows) > 0:
                raise Mismatch(f"underflow takes most of its {tensor}, so {role} is wrong")
