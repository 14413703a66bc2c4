"""The directional derivative of one operator's results, in float32 and with no backward code.

torch's forward-mode formulas give most. A fused kernel gets those of its definition, and an
operator that has none gets a difference quotient in float64.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import internals
from bitproof.audit.capture.taps import Operation, tensors_in

_STEP = 1e-6  # of a difference quotient, relative to the size of the inputs
_SCORES = 2**24  # of attention, that exist at a time
ATTENTION = tuple(
    f"aten::_scaled_dot_product_{kernel}_attention{device}"
    for kernel, device in (("flash", "_for_cpu"), ("flash", ""), ("efficient", ""), ("cudnn", ""))
)
Given = Mapping[str, Any]


class NoDerivative(Exception):
    pass


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def of(
    operation: Operation,
    tangents: Mapping[int, Tensor],
    result: Any = None,
    *,
    straight_through: bool = False,
) -> list[Tensor | None]:
    """For each tensor of the result, and then for each argument that it changes.

    `tangents` are by the ids of inputs. An operator that changes an argument must not have run yet,
    and any other must have given `result`. With `straight_through`, `round` passes a tangent on.
    """
    function = _function(operation, result, straight_through=straight_through)
    try:
        try:
            found = _by_formula(operation, function, tangents)
        except RuntimeError:  # it has no formula, or that needs a result which was not asked for
            found = _by_difference(operation, function, tangents)
    except (RuntimeError, TypeError, IndexError) as error:
        raise NoDerivative(f"{operation.name} has no derivative that the audit knows") from error
    # An infinite mask times a tangent of zero gives NaN.
    return [None if tangent is None else tangent.nan_to_num(0, 0, 0) for tangent in found]


def _function(
    operation: Operation, result: Any, *, straight_through: bool
) -> Callable[[Given], list[Tensor]]:
    name, operator = operation.name, operation.operator
    changed = internals.written_by(operator)
    if name in ATTENTION and not operation.is_random:
        return _attention
    if name in _DEFINITIONS:
        return lambda given: _DEFINITIONS[name](given, result)
    if name in _PICKS and not changed and len(tensors_in(result)) == 2:
        return lambda given: _picked(given, result)
    if name in ("aten::round", "aten::round_") and straight_through:
        return lambda given: [given["self"]] * (1 + len(changed))
    if operation.is_random or operation.is_foreign:
        raise NoDerivative(f"{name} has no derivative that the audit knows")
    outs = [own for own in changed if own in operation.kwargs]

    def run(given: Given) -> list[Tensor]:
        positional = list(given.values())[: len(operation.args)]
        keywords = {own: given[own] for own in operation.kwargs if own not in outs}
        found = tensors_in((operator.overloadpacket if outs else operator)(*positional, **keywords))
        return found + (found if outs else tensors_in([given[own] for own in changed]))

    return run


def _widened(operation: Operation, dtype: torch.dtype, prepare: Callable[..., Tensor]) -> Given:
    written = set(map(id, operation.written))

    def widen(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [widen(item) for item in value]
        if isinstance(value, torch.dtype):
            return dtype if value.is_floating_point else value
        if not isinstance(value, Tensor):
            return value
        own = dtype.to_complex() if value.is_complex() else dtype
        # Batch norm changes its vectors of statistics, though its schema does not say so.
        copy = id(value) in written or value.ndim == 1
        wide = value.detach().to(own if is_continuous(value) else value.dtype, copy=copy)
        return prepare(value, wide)

    given = {name: widen(value) for name, value in operation.given.items()}
    return given | {name: False for name in ("half_to_float",) if name in given}


def _by_formula(
    operation: Operation, function: Callable[[Given], list[Tensor]], tangents: Mapping[int, Tensor]
) -> list[Tensor | None]:
    with internals.forward_mode() as level:

        def paired(tensor: Tensor, wide: Tensor) -> Tensor:
            if (tangent := tangents.get(id(tensor))) is None:
                return wide
            if operation.written or 0 in wide.stride() or wide.storage_offset():
                wide, tangent = wide.contiguous(), tangent.clone()
            return internals.dual(wide, tangent, level)

        found = function(_widened(operation, torch.float32, paired))
        return [internals.tangent_of(t, level) if is_continuous(t) else None for t in found]


def _by_difference(
    operation: Operation, function: Callable[[Given], list[Tensor]], tangents: Mapping[int, Tensor]
) -> list[Tensor | None]:
    live = [(t, tangents[id(t)]) for t in operation.inputs if id(t) in tangents]
    speeds = [
        tangent.abs().max() / (1e-3 + t.abs().nan_to_num(0, 0, 0).mean()) for t, tangent in live
    ]
    step = _STEP / (torch.stack(speeds).max().double() + 1e-30)

    def at(sign: int) -> list[Tensor]:
        def moved(tensor: Tensor, wide: Tensor) -> Tensor:
            return wide + sign * step * tangents[id(tensor)] if id(tensor) in tangents else wide

        return function(_widened(operation, torch.float64, moved))

    return [
        ((up - down) / (2 * step)).to(torch.complex64 if up.is_complex() else torch.float32)
        if is_continuous(up)
        else None
        for up, down in zip(at(1), at(-1), strict=True)
    ]


def mask_of(given: Given) -> Tensor | None:
    """What an attention kernel adds to its scores."""
    return given.get("attn_mask", given.get("attn_bias"))


def scale_of(given: Given) -> float:
    scale = given.get("scale")
    return 1 / math.sqrt(given["query"].shape[-1]) if scale is None else scale


def _attention(given: Given) -> list[Tensor]:
    query, mask = given["query"], mask_of(given)
    key, value = (
        own.repeat_interleave(query.shape[1] // own.shape[1], 1)
        for own in (given["key"], given["value"])
    )
    length, width = query.shape[2], key.shape[2]
    if given.get("is_causal") and length != width:
        raise RuntimeError("kernels differ in how they align such a mask")
    count = max(_SCORES // (math.prod(query.shape[:2]) * width), 1)
    parts = []
    for start in range(0, length, count):
        rows = slice(start, start + count)
        scores = query[:, :, rows] @ key.mT * scale_of(given)
        if mask is not None:
            scores = scores + mask.expand(*mask.shape[:-2], length, width)[..., rows, :]
        if given.get("is_causal"):
            ahead = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device)
            scores = scores.masked_fill(ahead.triu(start + 1), -math.inf)
        parts.append(scores.softmax(-1) @ value)
    return [torch.cat(parts, 2)]


def _picked(given: Given, result: Sequence[Tensor]) -> list[Tensor]:
    """Ties are common in 16 bits, so this follows the run's own choice."""
    source, (values, index) = given["self"], result
    dim = given.get("dim", -1) % source.ndim
    index = index if index.ndim == source.ndim else index.unsqueeze(dim)
    return [source.gather(dim, index).reshape(values.shape)]


def _embedding(given: Given, _: Any) -> list[Tensor]:
    """torch gives the padding's row no gradient."""
    if given.get("scale_grad_by_freq"):
        raise RuntimeError("its gradient is meant to differ")
    ids = given["indices"]
    return [given["weight"][ids] * (ids != given.get("padding_idx", -1))[..., None]]


def _dropout(given: Given, result: Sequence[Tensor]) -> list[Tensor]:
    kept = 1.0 if given["train"] is False else 1 - given["p"]
    return [given["input"] * result[1] / (kept or 1)]


def _scaled_mm(given: Given, _: Any) -> list[Tensor]:
    product = (given["self"] * given["scale_a"]) @ (given["mat2"] * given["scale_b"])
    return [product if given.get("bias") is None else product + given["bias"]]


def _grouped_mm(given: Given, _: Any) -> list[Tensor]:
    left, right = given["self"], given["mat2"]
    if given.get("offs") is None:
        return [left @ right]
    *groups, rest = left.tensor_split(given["offs"].long().cpu())
    parts = [rows @ matrix for rows, matrix in zip(groups, right, strict=False)]
    return [torch.cat([*parts, left.new_zeros(len(rest), right.shape[-1])])]


_PICKS = {"aten::topk", "aten::sort", "aten::max", "aten::min"}
_DEFINITIONS: dict[str, Callable[[Given, Any], list[Tensor]]] = {
    "aten::embedding": _embedding,
    "aten::native_dropout": _dropout,
    "aten::_scaled_mm": _scaled_mm,
    "aten::_grouped_mm": _grouped_mm,
}
