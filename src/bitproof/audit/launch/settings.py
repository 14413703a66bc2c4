"""What an audit was asked to do. The command hands it to its processes in a file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bitproof.errors import BadInput

DEFAULT_STEPS = 3
LEVELS = "quick", "full"
_FILE = "settings"


@dataclass(frozen=True)
class Settings:
    folder: str  # where each process leaves its record
    first: int = 1  # the optimizer steps to judge, counted from 1 in each process
    last: int = DEFAULT_STEPS
    every: int | None = None  # judge as many steps again after this many
    stop: bool = False  # after the last, wait to be ended
    level: str = "quick"

    def __post_init__(self) -> None:
        if not 1 <= self.first <= self.last:
            raise BadInput(f"steps {self.first} to {self.last}: steps count upward from 1")
        if self.every is not None and self.every < 1:
            raise BadInput(f"every {self.every} steps: give a count of at least 1")
        if self.level not in LEVELS:
            raise BadInput(f"level {self.level!r}: choose {' or '.join(LEVELS)}")
        if self.level == "full" and self.first == self.last and not self.every:
            raise BadInput("the full level measures its memory in one step, so judge at least two")
        if self.every and self.stop:
            raise BadInput("--stop ends the run at the first verdict, so --every cannot apply")

    def judges(self, step: int) -> bool:
        since = step - self.first
        return (
            since >= 0 and (since % self.every if self.every else since) <= self.last - self.first
        )

    def write(self) -> None:
        Path(self.folder, _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: str) -> Self:
        return cls(**json.loads(Path(folder, _FILE).read_text()))
