"""What judging gives, as plain data. Importing this module loads no torch or NumPy."""

import math
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, Field, PositiveInt

from bitproof.backends.protocol import Arithmetic

Verdict = Literal["passed", "failed", "error", "skipped", "known", "not_run"]
# What a case shows to be right. "values" is any comparison on real data. The others add to it,
# except "casts": a cast says nothing about a recipe.
Coverage = Literal["casts", "values", "quantizer", "gemm", "weights"]
# What a failure does to the values, from the worst to the least.
Harm = Literal["not-finite", "wrong-value", "more-error", "other-bits"]
HARMS: tuple[Harm, ...] = get_args(Harm)
MILD: tuple[Harm, ...] = ("more-error", "other-bits")

MAP_ROWS, MAP_COLUMNS = 32, 64


class Measure(BaseModel):
    """One compared quantity. For an exact comparison, error counts what differs and bound is 0."""

    name: str
    error: float | None  # null if not finite
    bound: float | None
    floor: float | None = None  # an error below this fails too

    @classmethod
    def of(cls, name: str, error: float, bound: float, floor: float | None) -> Self:
        finite = [float(value) if math.isfinite(value) else None for value in (error, bound)]
        return cls(name=name, error=finite[0], bound=finite[1], floor=floor)

    def broken(self) -> bool:
        if self.error is None:
            return True
        too_low = self.floor is not None and self.error < self.floor
        return too_low or self.error > (self.bound or 0)

    def complaint(self) -> str:
        """Says how a broken measure is broken."""
        if self.error is None or self.bound is None:
            return f"{self.name}: the error or its bound is not finite"
        if self.floor is not None and self.error < self.floor:
            return f"{self.name}: {self.error:.6g} is under the floor {self.floor:.6g}"
        return f"{self.name}: {self.error:.6g} is over the bound {self.bound:.6g}"

    def nearness(self) -> tuple[bool, float]:
        """Orders measures from the safest to the most broken."""
        return self.broken(), self.closeness()

    def closeness(self) -> float:
        """The error as a share of its bound."""
        if self.error is None or (self.error and not self.bound):
            return math.inf
        return self.error / self.bound if self.bound else 0.0


class Map(BaseModel):
    """Where an output is wrong. It is seen as a matrix, and cut into cells."""

    name: str
    shape: tuple[PositiveInt, PositiveInt]
    cell: tuple[PositiveInt, PositiveInt]  # the rows and columns that one cell covers
    # A digit for each cell: the share of its elements that are wrong, in ninths, rounded up.
    rows: list[Annotated[str, Field(pattern=f"^[0-9]{{1,{MAP_COLUMNS}}}$")]] = Field(
        min_length=1, max_length=MAP_ROWS
    )


class Case(BaseModel):
    """One check of one backend. `error` and `bound` are those of its tightest measure."""

    id: str
    backend: str | None = None
    recipe: str | None = None
    arithmetic: Arithmetic | None = None
    verdict: Verdict = "not_run"
    message: str = ""
    seconds: float = 0.0
    error: float | None = None
    bound: float | None = None
    measures: list[Measure] = []
    digest: str | None = None  # of the output bits
    notes: dict[str, str] = {}
    curves: dict[str, list[float | None]] = {}  # such as a loss at each step; null if not finite
    covers: list[Coverage] = []  # empty if it failed, or compared only trivial inputs
    findings: list[str] = []  # ids of the known findings that showed
    symptom: str = ""  # the failure that one of them excused by its message
    gone: list[str] = []  # ids of the findings that were expected here, and did not show
    follows: str | None = None  # the id of an earlier failure that this one is grouped under
    harm: Harm | None = None  # of a mismatch. A known case has one if `--fail-on` let it pass
    cause: str = ""  # the same text in all cases that are wrong in the same way
    define: str = ""  # the source of a `define` method under which the case would pass
    figures: dict[str, float] = {}  # of a stored tensor, such as its quantization error
    repeat: str | None = None  # the command that repeats a failure
    vector: str | None = None  # folder of the smallest failing input, relative to the report
    smallest: str = ""  # that input, in a few words
    issue: str | None = None  # a bug report with a reproducer, relative to the report
    map: Map | None = None

    @property
    def check(self) -> str:
        return self.id.partition("/")[0]

    @property
    def failed(self) -> bool:
        return self.verdict in ("failed", "error")

    @property
    def ran(self) -> bool:
        return self.verdict not in ("skipped", "not_run")
