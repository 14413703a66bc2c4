"""The comparisons of one case, and the record of them that goes into the report."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bitproof.formats import Format
from bitproof.judge.harm import grade_bits
from bitproof.judge.results import HARMS, MAP_COLUMNS, MAP_ROWS, MILD, Coverage, Harm, Map, Measure
from bitproof.oracle import Array, decode
from bitproof.oracle.bounds import Estimate
from bitproof.recipes import Spec


@dataclass(frozen=True)
class CastInput:
    x: Array
    format: Format


@dataclass(frozen=True)
class QuantizerInput:
    x: Array
    spec: Spec
    columnwise: bool


class Mismatch(AssertionError):
    """The backend ran, and gave a wrong result."""

    failing_input: CastInput | QuantizerInput | None = None  # for the caller to save
    map: Map | None = None  # where the output is wrong
    harm: Harm = "wrong-value"  # unless its values show otherwise
    cause: str = ""  # what it has in common with other mismatches
    define: str = ""  # source code under which it would be none
    at: tuple[int, ...] = ()  # the element that shows it best
    explanation: str = ""  # a cause that has been shown to give this very error, and no other

    def graded(self, harm: Harm, cause: str = "") -> Self:
        self.harm, self.cause = harm, cause
        return self

    @property
    def mildness(self) -> int:
        return HARMS.index(self.harm)


class Check:
    """Makes comparisons, and keeps their measures and a digest of the outputs.

    A comparison that fails raises `Mismatch`. With `keep_going` it adds that to `mismatches`
    instead, so that the caller can see every one. With `past_mild` it goes on only after a mild
    one, which must not hide a worse. With `past_explained` it goes on after one whose cause is
    known, for the same reason.
    """

    def __init__(
        self, *, keep_going: bool = False, past_mild: bool = False, past_explained: bool = False
    ) -> None:
        self.past_explained = past_explained
        self.keep_going = keep_going
        self.past_mild = past_mild
        self.mismatches: list[Mismatch] = []
        self.measures: dict[str, Measure] = {}
        self.notes: dict[str, str] = {}  # facts worth reporting, such as an accumulator's width
        self.curves: dict[str, list[float | None]] = {}
        self.figures: dict[str, float] = {}
        self.findings: set[str] = set()  # ids of the known findings that this case ran into
        self.covers: set[Coverage] = set()  # what the comparisons so far show to be right
        self.calls: set[str] = set()  # library functions that the backend was seen to call
        self.map: Map | None = None  # where the last comparison that failed was wrong
        self._digest = hashlib.sha256()
        self._comparing = False

    @property
    def digest(self) -> str | None:
        return self._digest.hexdigest()[:16] if self.measures else None

    @contextmanager
    def comparison(self) -> Iterator[None]:
        """Makes the enclosed code one comparison, which ends at its first `Mismatch`."""
        if self._comparing:  # this is a part of a larger one
            yield
            return
        self._comparing = True
        earlier_map = self.map
        try:
            yield
        except Mismatch as mismatch:
            if self.map is not earlier_map:
                mismatch.map = self.map
            if self.past_explained and mismatch.explanation:
                is_news = all(m.explanation != mismatch.explanation for m in self.mismatches)
            elif self.past_mild and mismatch.harm in MILD:
                others = (m for m in self.mismatches if not m.explanation)
                is_news = all(mismatch.mildness < m.mildness for m in others)
            elif not self.keep_going:
                raise
            if self.keep_going or is_news:
                # Without its traceback, a mismatch does not keep the compared arrays alive.
                self.mismatches.append(mismatch.with_traceback(None))
        finally:
            self._comparing = False

    @contextmanager
    def explaining(self, cause: Callable[[], str | None]) -> Iterator[None]:
        """One comparison. If it fails, `cause` tests a known fault's prediction, and names it.

        A built-in finding matches that name, so it excuses only what the prediction covers.
        """
        with self.comparison():
            try:
                yield
            except Mismatch as mismatch:
                if not mismatch.explanation and (explanation := cause()):
                    mismatch.explanation = explanation
                    mismatch.args = (f"{mismatch}. {explanation}",)
                raise

    def export(self) -> dict[str, Any]:
        """What a rank sends to the process that writes the report."""
        return {
            "measures": [measure.model_dump() for measure in self.measures.values()],
            "notes": self.notes,
            "digest": self.digest,
            "map": self.map and self.map.model_dump(),
            "findings": sorted(self.findings),
            "covers": sorted(self.covers),
            "calls": sorted(self.calls),
            "mismatches": [(str(m), m.explanation) for m in self.mismatches],
        }

    def absorb(self, exported: dict[str, Any]) -> None:
        """Take in what one rank compared."""
        for measure in exported["measures"]:
            self._keep(Measure(**measure))
        self.notes = exported["notes"] | self.notes
        self.findings.update(exported["findings"])
        self.covers.update(exported["covers"])
        self.calls.update(exported["calls"])
        for text, explanation in exported["mismatches"]:
            if not explanation or all(m.explanation != explanation for m in self.mismatches):
                self.mismatches.append(mismatch := Mismatch(text))
                mismatch.explanation = explanation
        self.map = self.map or (exported["map"] and Map(**exported["map"]))
        self._digest.update(str(exported["digest"]).encode())

    def output(self, name: str, got: Array, like: Array, *, same_dtype: bool = True) -> None:
        """Add an output to the digest, and check that it has the shape and dtype of `like`."""
        self._digest.update(np.ascontiguousarray(got).reshape(-1).view(np.uint8).data)
        with self.comparison():
            if got.shape != like.shape:
                raise Mismatch(f"{name} has shape {got.shape}, expected {like.shape}")
            if same_dtype and got.dtype != like.dtype:
                raise Mismatch(f"{name} has dtype {got.dtype}, expected {like.dtype}")

    def measure(self, name: str, error: float, bound: float, floor: float | None = None) -> None:
        """Record a result. Of several under one name, the one nearest its bound is kept."""
        self._keep(Measure.of(name, error, bound, floor))

    def _keep(self, new: Measure) -> None:
        self.measures[new.name] = max(self.measures.get(new.name, new), new, key=Measure.nearness)

    def locate(self, name: str, wrong: Array) -> None:
        """Keep where an output is wrong, for the report to draw."""
        self.map = map_of(name, wrong) if wrong.any() else None

    def curve(self, name: str, values: Iterable[float]) -> None:
        """Keep a value for each step, for the report to draw."""
        self.curves[name] = [float(value) if np.isfinite(value) else None for value in values]

    def at_most(self, name: str, error: float, bound: float, meaning: str = "") -> None:
        """`meaning` tells the reader of a failure what went wrong."""
        self.measure(name, error, bound)
        with self.comparison():
            if not error <= bound:
                message = f"{name}: {error:.6g} is over the bound {bound:.6g}. {meaning}"
                raise Mismatch(message.strip()).graded(_harm_of(error))
            self.covers.add("values")

    def same_bits(
        self,
        name: str,
        got: Array,
        want: Array,
        fmt: Format | None = None,
        *,
        source: Array | None = None,
        covers: Coverage = "values",
    ) -> None:
        """The error is the number of elements that differ. `source` holds each element's input."""
        with self.comparison():
            self.output(name, got, want)
            got, want = np.atleast_1d(got, want)
            wrong = differing(got, want, fmt)
            self.measure(name, int(np.count_nonzero(wrong)), 0)
            if wrong.any():
                at = first(wrong)
                self.locate(name, wrong)
                raise Mismatch(
                    f"{name}: {wrong.sum()} of {wrong.size} differ. First at {list(at)}: "
                    + ("" if source is None else f"input {show(source[at])}, ")
                    + f"expected {show(want[at], fmt)}, got {show(got[at], fmt)}"
                ).graded(
                    grade_bits(
                        got[wrong], want[wrong], fmt, None if source is None else source[wrong]
                    )
                )
            if want.any():
                self.covers.add(covers)

    @np.errstate(all="ignore")
    def within(
        self, name: str, got: Array, want: Estimate, taken: tuple[Array, ...] | None = None
    ) -> None:
        """Every element is within its tolerance. The element nearest to that is the measure.

        If `got` is a sample of an output, `taken` has its indices along each axis.
        """
        with self.comparison():
            self.output(name, got, want.value, same_dtype=False)
            if got.size == 0:
                self.measure(name, 0, 0)
                return
            error, slack = _errors(got, want)
            worst = np.where(error == 0, 0, error / slack).argmax()
            self.measure(name, error.flat[worst], slack.flat[worst])
            wrong = ~(error <= slack)
            if wrong.any():
                at = first(wrong)
                if taken is None:
                    self.locate(name, wrong)
                place = [int(taken[axis][i]) if taken else i for axis, i in enumerate(at)]
                value, given = np.atleast_1d(want.value, got.astype(np.float64))
                raise Mismatch(
                    f"{name}: {wrong.sum()} of {wrong.size} are out of bounds. "
                    f"First at {place}: "
                    f"expected {value[at]:.9g} +- {slack[at]:.3g}, got {given[at]:.9g}"
                ).graded(_harm_of(given[wrong & np.isfinite(value)]))
            if np.any(want.value):
                self.covers.add("values")


def _harm_of(values: Array | float) -> Harm:
    """For values that are out of their bounds."""
    return "wrong-value" if np.isfinite(values).all() else "not-finite"


@np.errstate(all="ignore")
def _errors(got: Array, want: Estimate) -> tuple[Array, Array]:
    """Each element's error and tolerance. Only a NaN matches a NaN, and likewise an infinity."""
    got, value, slack = np.atleast_1d(got.astype(np.float64), want.value, want.slack)
    alike = (got == value) | (np.isnan(got) & np.isnan(value))
    error = np.where(alike, 0, np.nan_to_num(np.abs(got - value), nan=np.inf, posinf=np.inf))
    return error, np.where(np.isfinite(value), slack, 0)


def holds(comparison: Callable[[Check], object]) -> bool:
    """Whether it passes. Nothing is recorded."""
    try:
        comparison(Check())
    except Mismatch:
        return False
    return True


def differing(got: Array, want: Array, fmt: Format | None = None) -> Array:
    """Where the bits differ. Any NaN matches any other; `fmt` says that the arrays hold codes."""
    bits = f"u{want.itemsize}"
    wrong: Array = got.view(bits) != want.view(bits)
    if wrong.any():
        a, b = got[wrong], want[wrong]
        if fmt is not None and fmt.nan_code is not None:
            a, b = decode(a, fmt), decode(b, fmt)
        wrong[wrong] = ~(np.isnan(a) & np.isnan(b))
    return wrong


def first(wrong: Array) -> tuple[int, ...]:
    """The index of the first element that is set."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(wrong), wrong.shape))


def show(value: np.generic, fmt: Format | None = None) -> str:
    """A number with its bits, or a code with its value."""
    bits = int(value.view(f"u{value.itemsize}"))
    if fmt is not None and bits < 2**fmt.bits:
        return f"0x{bits:02X} ({float(decode(np.array(bits), fmt)):g})"
    if value.dtype == np.uint8:
        return f"0x{bits:02X}"
    return f"{value.astype(np.float64):.9g} (0x{bits:0{2 * value.itemsize}X})"


def map_of(name: str, wrong: Array) -> Map:
    """Each side of a cell is a power of two, so that cells line up with blocks."""
    matrix = wrong.reshape(-1, wrong.shape[-1])
    counts = matrix
    cell = []
    sizes = []  # of each cell along each axis: those at the edge are smaller
    for axis, (length, most) in enumerate(zip(matrix.shape, (MAP_ROWS, MAP_COLUMNS), strict=True)):
        cell.append(1 << ((length - 1) // most).bit_length())
        starts = np.arange(0, length, cell[-1])
        counts = np.stack([part.sum(axis) for part in np.split(counts, starts[1:], axis)], axis)
        sizes.append(np.diff(starts, append=length))
    ninths = -(-9 * counts // np.outer(*sizes))
    rows = ["".join(map(str, row)) for row in ninths]
    return Map(name=name, shape=matrix.shape, cell=(cell[0], cell[1]), rows=rows)
