"""The contents of report.json. results/report.schema.json is generated from these classes."""

import math
from collections import Counter
from typing import Literal, Self

from pydantic import BaseModel

from bitproof.judge.results import Case, Verdict


class Quantization(BaseModel):
    """What quantizing did to one tensor of a layer, in the worst call."""

    error: float  # the norm of the change, relative to that of the tensor
    underflow: float  # the share of its nonzero elements that became zero
    saturation: float  # the share that was clipped

    def worst(self, other: Self) -> Self:
        return self.model_copy(update={name: max(getattr(other, name), own) for name, own in self})


class LayerPrecision(BaseModel):
    gemms: dict[str, str] = {}  # for y, dgrad and wgrad, the formats of the operands
    roles: dict[str, Quantization] = {}  # for the input, the weight and the gradient

    def worst(self, other: Self) -> Self:
        roles = {role: own.worst(other.roles.get(role, own)) for role, own in self.roles.items()}
        update = {"gemms": other.gemms | self.gemms, "roles": other.roles | roles}
        return self.model_copy(update=update)


class Share(BaseModel):
    """How many weights were judged, as tensors and as elements."""

    judged: int
    total: int
    judged_elements: int
    elements: int

    @property
    def percent(self) -> float:
        """The lesser of the two shares, so that neither small nor few tensors can hide."""
        pairs = (self.judged, self.total), (self.judged_elements, self.elements)
        return min(100 * judged / total if total else 100 for judged, total in pairs)

    def __str__(self) -> str:
        return f"{math.floor(self.percent * 10) / 10:g}% of {self.total}"


class Coverage(BaseModel):
    trained: Share  # whose gradient and update were compared
    linear: Share  # the weights of linear layers that were in a judged GEMM or layer
    derivative: Share | None = None  # at the full level, the modules whose derivative was checked


class Survey(BaseModel):
    """What an audit saw of a run, apart from its verdicts."""

    steps: list[int] = []
    ranks: int = 1
    flops: dict[str, int] = {}  # of GEMMs, by precision
    weights: dict[str, int] = {}  # elements, by the precision in which the forward pass uses them
    left_out: list[str] = []  # weights in high precision, where others are quantized
    layers: dict[str, LayerPrecision] = {}
    gradients: dict[str, str] = {}  # for each optimizer, what its first gradient was
    lost_updates: float | None = None  # the share of elements that had a gradient, and stayed
    changes: list[str] = []  # what the script does to gradients before its steps
    layout: list[str] = []  # who declared what each weight is, or that it was inferred
    coverage: Coverage | None = None
    detects: dict[str, float] = {}  # by kind of case, the least relative error that would fail
    unseen: list[str] = []  # what was not judged, and why


class Report(BaseModel):
    """One run of one suite."""

    schema_version: Literal[1] = 1
    session: str
    # A report says "incomplete" while the run is in progress, and so also after a SIGKILL.
    status: Literal["passed", "failed", "bad_input", "cannot_run", "incomplete"] = "incomplete"
    exit_code: int = 1
    cause: str = ""  # why the run as a whole failed, where no case says so
    warnings: list[str] = []  # what the user should know, though it changed no verdict
    running: str | None = None  # the case in progress when the run was cut short
    started: str
    seconds: float = 0.0
    arguments: list[str] = []
    seed: int = 0
    level: str = "quick"
    stack: dict[str, str] = {}
    cases: list[Case] = []
    survey: Survey | None = None  # of an audit

    def counts(self) -> Counter[Verdict]:
        return Counter(case.verdict for case in self.cases)
