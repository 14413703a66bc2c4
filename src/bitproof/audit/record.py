"""What one process found. It leaves this in a file, or sends it to the first rank."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from bitproof.judge.ledger import Failure
from bitproof.judge.results import Case
from bitproof.report.model import LayerPrecision


class Tally(BaseModel):
    """Figures that need no verdict."""

    flops: dict[str, int] = {}  # by precision
    weights: dict[str, tuple[str, int]] = {}  # each parameter's precision and size
    layers: dict[str, LayerPrecision] = {}
    updates: float = 0  # elements that had a gradient
    lost_updates: float = 0  # those that did not change
    gradients: dict[str, str] = {}  # for each optimizer, what its gradient was

    def count_flops(self, precision: str, flops: int) -> None:
        self.flops = dict(Counter(self.flops) + Counter({precision: flops}))


class Record(BaseModel):
    pid: int
    rank: int | None = None
    world: int = 1
    stack: dict[str, str] = {}
    steps: list[int] = []  # those that were judged
    cases: list[Case] = []
    failures: list[Failure] = []
    warnings: dict[str, list[str]] = {}  # each with the modules or parameters that it applies to
    unseen: dict[str, list[str]] = {}
    tally: Tally = Tally()
    error: str = ""  # of the audit itself

    def write(self, folder: Path, name: str) -> None:
        partial = folder / f"{name}.partial"
        partial.write_text(self.model_dump_json())
        partial.replace(folder / f"{name}.record")


def read_records(folder: Path) -> list[Record]:
    """In the order in which their processes began to train."""
    files = sorted(folder.glob("*.record"))
    return [Record.model_validate_json(file.read_bytes()) for file in files]
