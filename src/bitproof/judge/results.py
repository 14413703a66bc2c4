"""What judging gives, as plain data. Importing this module loads no torch or NumPy."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt

from bitproof.backends.protocol import Arithmetic

Verdict = Literal["passed", "failed", "error", "skipped", "known", "not_run"]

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
        return not self.closeness() <= 1 or (self.error or 0) < (self.floor or -math.inf)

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
    findings: list[str] = []
    repeat: str | None = None  # the command that repeats a failure
    vector: str | None = None  # folder of the smallest failing input, relative to the report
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
