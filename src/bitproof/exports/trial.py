"""The runs of one block: the original, the export's twin, the export, and plain rounding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.exports import limits, rounding, scales
from bitproof.exports.flow import NO_MARKS, Flow, Marks
from bitproof.exports.part import Part
from bitproof.exports.rotations import Rotation
from bitproof.exports.sites import Scale, Site
from bitproof.exports.twin import Twin
from bitproof.exports.verdicts import Verdict, Verdicts
from bitproof.judge.results import Measure

Forward = Callable[[Tensor], Tensor]


class Trial:
    def __init__(self, part: Part, forward: Forward, hidden: Tensor, *, is_head: bool) -> None:
        """This runs the original. The modules must hold its tensors for as long as this is used."""
        self._part = part
        self._sites = part.sites()
        self._forward = forward
        self._hidden = hidden
        self._is_head = is_head
        self._cache_scales: list[Scale] = []
        self._logits: list[Tensor] = []
        with Flow(self._sites, _record, lambda logits, _: self._logits.append(logits)):
            self.output = forward(hidden)

    def misfit(self, stream: Rotation | None) -> float:
        """How badly the weights fit, if this is the rotation of the residual stream."""
        self.explain(stream, Verdicts())
        pairs = (
            (piece.stored, piece.twin) for site in self._sites.values() for piece in site.pieces
        )
        return sum(limits.relative(a - b, b) for a, b in pairs if a is not None and b is not None)

    def explain(self, stream: Rotation | None, verdicts: Verdicts) -> None:
        """Find the twin, and give each tensor its verdict."""
        part = self._part
        sizes = [t.size for t in part.export.quantization.transforms]
        sizes += [getattr(part.architecture.text_config, "head_dim", None)] * bool(stream)
        marks = {key: part.changed[key][0] for key in part.vectors}
        bases = stream, None if self._is_head else stream
        twin = Twin(verdicts, frozenset(marks.values()), bases, sorted(set(filter(None, sizes))))

        def judge(scale: Scale, x: Tensor) -> Tensor:
            scales.judge_scale(verdicts, scale.key, scale, x)
            self._cache_scales.append(scale)
            return x

        logits = iter(self._logits)
        flow = Flow(self._sites, twin.multiply, lambda *own: twin.softmax(next(logits), *own))
        with self._as_exported(judge) as lent:
            for key, tensor in lent.items():
                flow.mark(tensor, frozenset([marks[key]]))
            with flow:
                got = self._forward(stream(self._hidden) if stream else self._hidden)
        twin.conclude(flow.marks_of(got), self._errors(got, stream)[1])

    def compare(self, name: str, stream: Rotation | None, known: Verdicts) -> Verdict | str:
        """The block's own verdict, or why it has none. `known` is what `explain` found."""
        pieces = [piece for site in self._sites.values() if site.calls for piece in site.pieces]
        if broken := next((piece for piece in pieces if piece.stored is None), None):
            return f"{broken.key} cannot be decoded"
        error, baseline = rounding.lesser_ratio(
            *(self._errors(self._quantized(stream, stored=own), stream) for own in (True, False))
        )
        verdicts = Verdicts()
        check = verdicts[name].check
        check.measure("error of the block", error, limits.BEHAVIOUR * baseline)
        check.figures = {"baseline": baseline, "block": min(error, 1e30)}
        check.covers |= {"values", "weights"}
        for scale in (scale for scale in self._cache_scales if not scale.is_stored):
            if problem := known[scale.key].problem:
                detail = str(problem).removeprefix(f"{scale.key}: ")
                verdicts.fail(name, f"{scale.key} is missing, so a server takes 1", detail)
            elif self._part.export.quantization.method != "modelopt":  # which means 1 by that
                verdicts.fail(name, "a scale is missing", scale.key)
        if error > limits.BEHAVIOUR * baseline:
            marks = [piece.mark for piece in pieces] + [scale.key for scale in self._cache_scales]
            marks += [p.input_scale.key + p.view.where for p in pieces if p.input_scale]
            marks += [self._part.changed[key][0] for key in self._part.vectors]
            detail = (
                f"its output is off by {error:.2%}, and that of plain rounding by {baseline:.2%}"
            )
            verdicts.fail(name, "it is worse than plain rounding", detail + _suspect(marks, known))
        return verdicts[name]

    def _quantized(self, stream: Rotation | None, *, stored: bool) -> Tensor:
        """With the export's weights and scales, or with plain rounding and scales that fit."""

        def rounded(scale: Scale | None, x: Tensor) -> Tensor:
            if scale is None:
                return x
            value = scale.value if stored else scales.fitted(x, scale)
            return rounding.activation(x, scale.bits, value)

        def multiply(site: Site, x: Tensor, bias: Tensor | None, _: Marks) -> tuple[Tensor, Marks]:
            x, parts = site.prepared(x), []
            for piece in site.pieces:
                weight = piece.stored if stored else piece.baseline
                assert weight is not None
                parts.append(F.linear(rounded(piece.input_scale, x), weight))
            y = torch.cat(parts, 1) if parts[1:] else parts[0]
            y = y if bias is None else y + bias
            return site.after(y) if site.after else y, NO_MARKS

        with self._as_exported(rounded), Flow(self._sites, multiply):
            return self._forward(stream(self._hidden) if stream else self._hidden)

    def _errors(self, got: Tensor, stream: Rotation | None) -> tuple[float, float]:
        """Relative to what the block adds to the residual stream."""
        if self._is_head:
            return rounding.errors(got, self.output)
        got = stream.undo(got) if stream else got
        return rounding.errors(got, self.output, self.output - self._hidden)

    @contextmanager
    def _as_exported(self, store: Callable[[Scale, Tensor], Tensor]) -> Iterator[dict[str, Tensor]]:
        """With the export's norms and biases. `store` gets what attention keeps under a scale."""
        architecture, extras = self._part.architecture, self._part.extras

        def attend(module: str, *operands: Tensor) -> Any:
            found = []
            for letter, x, at in zip("qkv", operands, ("q_attn", "k_cache", ""), strict=True):
                rotation, scale = (
                    extras.rotation(module, at, x.shape[-1]),
                    extras.cache_scale(module, letter),
                )
                x = rotation(x) if rotation else x
                found.append(store(scale, x) if scale else x)
            return tuple(found)

        before, architecture.attend = architecture.attend, attend
        try:
            with architecture.holding(self._part.vectors) as lent:
                yield lent
        finally:
            architecture.attend = before


def _record(site: Site, x: Tensor, bias: Tensor | None, _: Marks) -> tuple[Tensor, Marks]:
    y = F.linear(x, site.weight, bias)
    site.calls.append((x, bias, y.clone()))  # the module may change its result in place
    return y, NO_MARKS


def _closeness(verdict: Verdict) -> float:
    return max(map(Measure.closeness, verdict.check.measures.values()), default=0)


def _suspect(marks: list[str], known: Verdicts) -> str:
    """The tensor that has failed, or else the one that is nearest its limit."""
    scores = {m: (known[m].problem is not None, _closeness(known[m])) for m in marks if m in known}
    worst = max(scores, key=scores.__getitem__, default=None)
    return f". See {worst}" if worst and scores[worst] > (False, 0.4) else ""
