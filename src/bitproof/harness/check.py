"""The comparisons of one case, and the record of them that goes into the report."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bitproof.formats import Format
from bitproof.harness.report.model import MAP_COLUMNS, MAP_ROWS, Map, Measure
from bitproof.oracle import Array, decode
from bitproof.oracle.bounds import Estimate


class Mismatch(AssertionError):
    """The backend ran, and gave a wrong result."""

    # Saves the failing input as a golden vector in the given folder. Set where there is one.
    save: Callable[..., None] | None = None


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
    """Cells are powers of two on each side, so that they line up with blocks."""
    matrix = wrong.reshape(-1, wrong.shape[-1])
    counts, cell, sizes = matrix, [], []
    for axis, (length, most) in enumerate(zip(matrix.shape, (MAP_ROWS, MAP_COLUMNS), strict=True)):
        cell.append(1 << ((length - 1) // most).bit_length())
        starts = np.arange(0, length, cell[-1])
        counts = np.stack([part.sum(axis) for part in np.split(counts, starts[1:], axis)], axis)
        sizes.append(np.diff(starts, append=length))
    ninths = -(-9 * counts // np.outer(*sizes))
    rows = ["".join(map(str, row)) for row in ninths]
    return Map(name=name, shape=matrix.shape, cell=(cell[0], cell[1]), rows=rows)


class Check:
    def __init__(self) -> None:
        self.measures: dict[str, Measure] = {}
        self.notes: dict[str, str] = {}  # facts worth reporting, such as an accumulator's width
        self.curves: dict[str, list[float | None]] = {}
        self.findings: set[str] = set()  # ids of the known findings that this case ran into
        self.map: Map | None = None  # of the last comparison that failed
        self._digest = hashlib.sha256()

    @property
    def digest(self) -> str | None:
        return self._digest.hexdigest()[:16] if self.measures else None

    def export(self) -> dict[str, Any]:
        measures = [measure.model_dump() for measure in self.measures.values()]
        where = self.map and self.map.model_dump()
        return {"measures": measures, "notes": self.notes, "digest": self.digest, "map": where}

    def absorb(self, exported: dict[str, Any]) -> None:
        """Take in what one rank compared."""
        for measure in exported["measures"]:
            self._keep(Measure(**measure))
        self.notes = exported["notes"] | self.notes
        self.map = self.map or (exported["map"] and Map(**exported["map"]))
        self._digest.update(str(exported["digest"]).encode())

    def output(self, name: str, got: Array, like: Array, *, same_dtype: bool = True) -> None:
        """Take an output into the digest, and see that it has the form of `like`."""
        self._digest.update(np.ascontiguousarray(got).reshape(-1).view(np.uint8).data)
        if got.shape != like.shape:
            raise Mismatch(f"{name} has shape {got.shape}, expected {like.shape}")
        if same_dtype and got.dtype != like.dtype:
            raise Mismatch(f"{name} has dtype {got.dtype}, expected {like.dtype}")

    def measure(self, name: str, error: float, bound: float, floor: float | None = None) -> None:
        """Record a result. Of several under one name, the one nearest its bound is kept."""
        self._keep(Measure.of(name, error, bound, floor))

    def _keep(self, new: Measure) -> None:
        self.measures[new.name] = max(self.measures.get(new.name, new), new, key=Measure.closeness)

    def locate(self, name: str, wrong: Array) -> None:
        """Keep where an output is wrong, for the report to draw."""
        self.map = map_of(name, wrong) if wrong.any() else None

    def curve(self, name: str, values: Iterable[float]) -> None:
        """Keep a value for each step, for the report to draw."""
        self.curves[name] = [float(value) if np.isfinite(value) else None for value in values]

    def at_most(self, name: str, error: float, bound: float, meaning: str = "") -> None:
        self.measure(name, error, bound)
        if not error <= bound:
            raise Mismatch(f"{name}: {error:.6g} is over the bound {bound:.6g}. {meaning}".strip())

    def same_bits(
        self,
        name: str,
        got: Array,
        want: Array,
        fmt: Format | None = None,
        *,
        source: Array | None = None,
    ) -> None:
        """The error is the number of elements that differ. `source` is the input of each."""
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
            )

    @np.errstate(all="ignore")
    def within(self, name: str, got: Array, want: Estimate) -> None:
        """Every element is within its slack. A NaN or an infinity must be met by its like."""
        self.output(name, got, want.value, same_dtype=False)
        got, value, slack = np.atleast_1d(got.astype(np.float64), want.value, want.slack)
        slack = np.where(np.isfinite(value), slack, 0)
        alike = (got == value) | (np.isnan(got) & np.isnan(value))
        error = np.where(alike, 0, np.nan_to_num(np.abs(got - value), nan=np.inf, posinf=np.inf))
        ratio = np.where(error == 0, 0, error / slack)
        wrong = ~(error <= slack)
        if got.size == 0:
            self.measure(name, 0, 0)
            return
        self.measure(name, error.flat[ratio.argmax()], slack.flat[ratio.argmax()])
        if wrong.any():
            at = first(wrong)
            self.locate(name, wrong)
            raise Mismatch(
                f"{name}: {wrong.sum()} of {wrong.size} are out of bounds. First at {list(at)}: "
                f"expected {value[at]:.9g} +- {slack[at]:.3g}, got {got[at]:.9g}"
            )
