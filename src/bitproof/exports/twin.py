"""Finds what calibration did to one block, and whether the block still computes the same.

The twin is the export before its weights were rounded. It is found one linear map at a time, in the
order in which the block runs with the export's own norms and biases:

1. The map's input is compared with the original's. It must be that input with a factor on each
   channel, and perhaps rotated. That dictates what the columns of the weight must be.
2. The stored rows may have factors of their own, or a rotation. Those are estimated, and passed on
   in the output, where a later map must make up for them.

So no name of a module, no offset of a norm and no claim of a recipe is relied on.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitproof.exports import limits, rotations, rounding, scales
from bitproof.exports.flow import NO_MARKS, Marks
from bitproof.exports.limits import relative
from bitproof.exports.rotations import Rotation
from bitproof.exports.sites import Piece, Site
from bitproof.exports.verdicts import Verdicts
from bitproof.judge.weights.causes import NOT_NEAREST
from bitproof.judge.weights.plain import CHANGED

_BF16 = 2.0**-8
_IDENTITY = 4 * _BF16  # how far an input may be from the original's, once its factors are taken out
_BETTER = 1.1  # by which factors on the rows must lower a weight's error, to be taken as meant
_OWN = 1.05  # and by which they must beat one common factor
_ALIKE = 0.5  # the relative error below which a weight is taken for a form of another


@dataclass(frozen=True)
class _Rows:
    """What a piece does to its output, beside the original's."""

    rotation: Rotation | None = None
    factors: Tensor | None = None

    def __call__(self, y: Tensor) -> Tensor:
        y = self.rotation(y) if self.rotation else y
        return y if self.factors is None else y * self.factors


class Twin:
    def __init__(
        self,
        verdicts: Verdicts,
        vectors: Marks,
        bases: tuple[Rotation | None, Rotation | None],
        sizes: Sequence[int],
    ) -> None:
        """`vectors` are the marks of changed norms and biases.

        `bases` rotate the block's input and its output. `sizes` are those of any other rotations.
        """
        self._stream, self._output_basis = bases
        self._noise = 0.0  # the largest error of plain rounding among the weights so far
        self._verdicts = verdicts
        self._vectors = vectors
        self._sizes = sizes
        self._rotations = [self._stream] if self._stream else []
        self._rows: dict[Piece, _Rows] = {}
        self._calls: Counter[Site] = Counter()
        self._scaled: dict[str, float] = {}  # by mark, how much the factors of its rows differ
        self._made_up: set[str] = set()  # marks for which some reader has changed
        self._missed: list[tuple[Piece, Marks]] = []  # readers that have not
        self._moved: list[Piece] = []  # no plain roundings, although nothing else changed for them

    def multiply(
        self, site: Site, x: Tensor, bias: Tensor | None, marks: Marks
    ) -> tuple[Tensor, Marks]:
        """The original's own output, as the twin would give it. So no error is passed on."""
        original, original_bias, y = site.calls[self._calls[site]]
        self._calls[site] += 1
        if self._calls[site] == 1:
            self._explain(site, original, x, marks)
            if site.bias_key and bias is not None and original_bias is not None:
                self._judge_bias(site, bias, original_bias)
            elif bias is not None and self._changes_rows(site):
                self._judge_bias(site, bias, bias)
        y = self._output(site, y)
        marks = frozenset(p.mark for p in site.pieces if self._needs_reader(site, p))
        return site.after(y) if site.after else y, marks

    def softmax(self, original: Tensor, logits: Tensor, marks: Marks) -> None:
        """No later weight can make up for factors on queries and keys. They must cancel here."""
        if scaled := marks & self._scaled.keys():
            unmasked = original.abs() < 2.0**64
            error = relative((logits - original)[unmasked], original[unmasked])
            if error > self._tolerance(scaled):
                self._blame_input("a softmax", marks, error)
            elif len(scaled) > 1:
                self._made_up |= scaled

    def conclude(self, escaped: Marks, error: float) -> None:
        """`escaped` are the marks of the block's output, and `error` is that output's."""
        if self._stream and error <= self._tolerance(escaped - self._vectors):
            self._made_up |= escaped & self._vectors  # such as an expert's bias, rotated
            escaped -= self._vectors
        for mark in escaped | ((self._vectors | self._scaled.keys()) - self._made_up):
            if mark in self._vectors:
                self._verdicts.fail(mark, CHANGED, "no weight makes up for that")
            elif mark in self._scaled:
                self._verdicts.fail(mark, "its rows are scaled, and nothing makes up for that")
            else:
                self._verdicts.fail(mark, "its rows are not rotated as the residual stream is")
        for mark in self._vectors:
            check = self._verdicts[mark].check
            check.measure("changes that nothing makes up for", mark not in self._made_up, 0)
            check.covers.add("values")
        for piece, marks in self._missed:
            if self._stream or marks & self._made_up:
                cause = "its input has changed, and its columns do not make up for that"
                self._verdicts.fail(piece.mark, cause, _sources(marks))
        # GPTQ and its kin move all the weights that they are given. One alone has a fault.
        for piece in self._moved if len(self._moved) < 2 else ():
            self._verdicts.fail(piece.mark, NOT_NEAREST)

    def _output(self, site: Site, y: Tensor) -> Tensor:
        return torch.cat([self._rows[piece](y[..., piece.rows]) for piece in site.pieces], -1)

    def _changes_rows(self, site: Site) -> bool:
        every = (self._rows[piece] for piece in site.pieces)
        return any(rows.rotation or rows.factors is not None for rows in every)

    def _needs_reader(self, site: Site, piece: Piece) -> bool:
        """Whether its output is unfit for the residual stream."""
        rows = self._rows[piece]
        rotation = None if site.after else rows.rotation
        return rows.factors is not None or rotation is not self._output_basis

    def _tolerance(self, estimated: object) -> float:
        """Factors that were estimated from rounded weights carry some of that rounding."""
        return max(_IDENTITY, self._noise / 2 if estimated else 0)

    def _explain(self, site: Site, original: Tensor, x: Tensor, marks: Marks) -> None:
        expected, changed = self._columns(site, original, x, marks)
        is_plain_input = not (changed or site.before or site.factors is not None)
        expected, x = site.absorbed(expected), site.prepared(x)
        for piece in site.pieces:
            self._rows[piece] = _Rows(site.after.reversed() if site.after else None)
            piece.twin = self._rows[piece](expected[piece.rows].T).T
            if piece.input_scale:
                mark = piece.input_scale.key + piece.view.where
                scales.judge_scale(self._verdicts, mark, piece.input_scale, x)
            if piece.stored is not None and not piece.comparison.is_plain:
                self._explain_rows(piece, site)
            piece.baseline = _rounded(piece, piece.twin)
            if piece.stored is None:
                continue
            if not piece.comparison.is_plain:
                self._made_up |= marks if changed else NO_MARKS
                self._judge(piece, x, marks if changed else NO_MARKS, is_plain_input)
            elif not is_plain_input and self._differs(piece, site):
                self._missed.append((piece, marks))

    def _differs(self, piece: Piece, site: Site) -> bool:
        """Whether the twin is more than a rounding away from the original's weight."""
        assert piece.twin is not None
        return relative(piece.twin - site.weight[piece.rows], piece.twin) > 2 * _BF16

    def _columns(
        self, site: Site, original: Tensor, x: Tensor, marks: Marks
    ) -> tuple[Tensor, bool]:
        """The weight that gives the original's output from this input, and whether it differs."""
        if not (marks or self._rotations) or not original.any():
            return site.weight, False
        best = None
        for rotation in (*(r for r in self._rotations[::-1] if r.fits(x.shape[1])), None):
            plain = rotation.undo(x) if rotation else x
            factors = (original * plain).sum(0) / plain.square().sum(0)
            error = rounding.errors(plain * factors.nan_to_num(0, 0, 0), original)[1]
            if best is None or error < best[0]:
                best = error, factors, rotation
            if error <= _IDENTITY:
                break
        assert best
        error, factors, rotation = best
        if error > self._tolerance(marks - self._vectors):
            self._blame_input(site.pieces[0].mark, marks, error)
        unknown = ~factors.isfinite()
        if unknown.any() and rotation is None and (stored := site.pieces[0].stored) is not None:
            # No token has this channel, so only the weight shows its factor.
            own = site.absorbed(site.weight)[site.pieces[0].rows]
            factors = factors.where(~unknown, (stored * own).sum(0) / own.square().sum(0))
        weight = site.weight * factors.nan_to_num(0, 0, 0)
        changed = rotation is not None or bool(((factors - 1).abs() > _BF16)[~unknown].any())
        return rotation.reader(weight) if rotation else weight, changed

    def _blame_input(self, reader: str, marks: Marks, error: float) -> None:
        """Of several weights with scaled rows, that with the most even factors is the suspect."""
        scaled = sorted(marks & self._scaled.keys(), key=self._scaled.__getitem__)
        detail = f"the input of {reader} is off by {error:.1%}"
        for mark in scaled[:1] or sorted(marks & self._vectors) or [reader]:
            cause = CHANGED if mark in self._vectors else "it changes what the block computes"
            self._verdicts.fail(mark, cause, f"{detail}. {_sources(marks)}")

    def _explain_rows(self, piece: Piece, site: Site) -> None:
        stored, plain = piece.stored, piece.twin
        assert stored is not None
        assert plain is not None
        rotation, weight = self._rows[piece].rotation, plain
        if not site.after and _rescaled(stored, plain)[1] > (self._stream is None) * _ALIKE / 2:
            rotation, weight = self._find_rotation(stored, plain)
        # Otherwise the rounding of a few large columns would look like factors on the rows.
        sizes = weight.norm(dim=0)
        sizes = sizes.clamp(min=max(float(sizes.median()), 2.0**-126))
        got, want = stored / sizes, weight / sizes
        (factors, error), unscaled = _rescaled(got, want), relative(got - want, got)
        # Smoothing gives each row a factor of its own. One factor for all is a wrong scale.
        common = relative(got - want * factors.median(), got)
        if error < _ALIKE and unscaled > _BETTER * max(error, _BF16) and common > _OWN * error:
            self._scaled[piece.mark] = float(factors.std(correction=0) / factors.abs().mean())
            self._rows[piece], piece.twin = _Rows(rotation, factors), weight * factors[:, None]
        else:
            self._rows[piece], piece.twin = _Rows(rotation), weight

    def _find_rotation(self, stored: Tensor, plain: Tensor) -> tuple[Rotation | None, Tensor]:
        """The rotation of the rows, if one makes the weight like the stored one."""
        known = [self._stream] if self._stream and len(self._stream.matrix) == len(plain) else []
        tried = [(None, plain), *((own, own.writer(plain)) for own in known)]
        errors = [_rescaled(stored, weight)[1] for _, weight in tried]
        if min(errors) < _ALIKE:
            return tried[errors.index(min(errors))]
        for size in (size for size in self._sizes if len(plain) % size == 0):
            found = rotations.between(plain.T, stored.T, size)[0]
            if _rescaled(stored, weight := found.writer(plain))[1] < _ALIKE / 2:
                self._rotations.append(found)
                return found, weight
        return None, plain

    def _judge(self, piece: Piece, x: Tensor, marks: Marks, is_plain_input: bool) -> None:
        verdict = self._verdicts[piece.mark]
        verdict.has_plain_input = is_plain_input and not (
            self._stream or self._rows[piece].rotation
        )
        self._noise = max(self._noise, limits.format_error(piece))
        if wrong := limits.judge_moved(verdict.check, piece, x):
            cause, detail = wrong
            if marks and cause == limits.TOO_FAR and _fits_other_columns(piece):
                cause = "its columns are scaled by other factors than its input"
            self._verdicts.fail(
                piece.mark, cause, ". ".join(filter(None, (detail, _sources(marks))))
            )
        elif verdict.has_plain_input and piece.mark not in self._scaled:
            if piece.scheme and piece.comparison.is_moved_throughout:
                self._moved.append(piece)
            else:
                cause = NOT_NEAREST if piece.scheme else CHANGED
                self._verdicts.fail(piece.mark, cause)

    def _judge_bias(self, site: Site, bias: Tensor, original: Tensor) -> None:
        """It must change as the rows do. Without `bias_key`, it has stayed as it was."""
        mark = site.bias_key or site.pieces[0].mark
        error = relative(bias - self._output(site, original), bias)
        self._verdicts[mark].check.measure("error of the bias", error, self._tolerance(True))
        if error > self._tolerance(True):
            cause = "the bias is not scaled or rotated as the rows of its weight are"
            self._verdicts.fail(mark, cause, f"it is off by {error:.1%}")
        elif self._changes_rows(site) and site.bias_key:
            self._made_up.add(mark)


def _rounded(piece: Piece, weight: Tensor) -> Tensor:
    return rounding.weight(weight, piece.scheme) if piece.scheme else weight


def _rescaled(stored: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """The best factor for each row, and the relative error that those leave."""
    factors = ((stored * weight).sum(1) / weight.square().sum(1)).nan_to_num(1, 1, 1)
    return factors, relative(stored - weight * factors[:, None], stored)


def _fits_other_columns(piece: Piece) -> bool:
    assert piece.stored is not None
    assert piece.twin is not None
    error = _rescaled(piece.stored.T, piece.twin.T)[1]
    return error < relative(piece.stored - piece.twin, piece.stored) / 1.2 and error < _ALIKE


def _sources(marks: Marks) -> str:
    return f"Calibration changed {', '.join(sorted(marks)[:4])}, which it reads" if marks else ""
