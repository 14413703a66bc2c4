"""What one process found. It leaves this in a file, or sends it to the first rank."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from bitproof.judge.results import Case
from bitproof.report.model import LayerPrecision

Kind = Literal[
    "resume", "data", "weights", "gemm", "layer", "kernel", "attention", "causal", "leak", "labels",
    "recompute", "compiled", "finite", "backward", "derivative", "gradient", "update", "parameters",
]  # fmt: skip
# Where each kind of check stands within a step.
PHASES: dict[Kind, int] = {
    "resume": 0,
    **dict.fromkeys(("data", "weights"), 1),
    **dict.fromkeys(("gemm", "layer", "kernel", "attention", "causal", "labels", "recompute"), 2),
    **dict.fromkeys(("leak", "compiled", "finite", "backward"), 3),
    "derivative": 4,
    "gradient": 5,
    "update": 6,
    "parameters": 7,
}
# What is compared for a weight. Its product is a GEMM or a layer that multiplies by it.
Aspect = Literal["gradient", "update", "product"]


class Failure(BaseModel):
    """The first time that a case failed in one process."""

    case: str
    kind: Kind
    subject: str  # a module or a parameter
    step: int
    rank: int | None  # None if no single rank is at fault, or if there are no ranks
    problem: str

    def __str__(self) -> str:
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"step {self.step}{rank}, {self.subject}: {self.problem}"


class Tally(BaseModel):
    """Figures that need no verdict."""

    flops: dict[str, int] = {}  # by precision
    weights: dict[str, tuple[str, int]] = {}  # each parameter's precision and size
    layers: dict[str, LayerPrecision] = {}
    updates: float = 0  # elements that had a gradient
    lost_updates: float = 0  # those that did not change
    gradients: dict[str, str] = {}  # for each optimizer, what its gradient was
    changes: dict[str, list[str]] = {}  # what the script does to gradients, and to which
    layout: list[str] = []
    detects: dict[str, float] = {}  # by kind of case, the widest limit on a relative error
    # What coverage is a share of: the sizes of the trained weights, and of linear layers' weights.
    trained: dict[str, int] = {}
    linear: dict[str, int] = {}
    cases_of: dict[Aspect, dict[str, set[str]]] = {"gradient": {}, "update": {}, "product": {}}


class Record(BaseModel):
    pid: int
    rank: int | None = None
    world: int = 1
    stack: dict[str, str] = {}
    steps: list[int] = []  # those that were watched, and in which an optimizer stepped
    cases: list[Case] = []
    failures: list[Failure] = []
    doubts: list[str] = []  # the skipped cases that show a difference which may be meant
    warnings: dict[str, list[str]] = {}  # by id, the modules or parameters that each applies to
    tally: Tally = Tally()
    error: str = ""  # of the audit itself

    def write(self, folder: Path, name: str) -> None:
        partial = folder / f"{name}.partial"
        partial.write_text(self.model_dump_json())
        partial.replace(folder / f"{name}.record")


def read_records(folder: Path, *, running: bool = False) -> list[Record]:
    """In the order in which their processes began to train.

    While a process has events that its record lacks, it keeps an empty `.open` file. An error of
    the audit's own goes into an `.error` file. Neither needs space, so a process that died or could
    not write never leaves a record that looks complete. That is no error while it is `running`.
    """
    records = {f.stem: Record.model_validate_json(f.read_bytes()) for f in folder.glob("*.record")}
    for file in (*folder.glob("*.error"), *(() if running else folder.glob("*.open"))):
        record = records.setdefault(file.stem, Record(pid=int(file.stem.rpartition("-")[2])))
        cause = "could not write to the temporary folder"
        if file.suffix == ".open":
            cause = "was killed, or left through os._exit, in the middle of its audit"
        said = file.read_text(errors="replace")
        record.error = record.error or said or f"process {record.pid} {cause}"
    return [records[name] for name in sorted(records)]
