"""What a run records: trainer_state.json in each checkpoint, and summary.json at the end."""

import re
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, Field, ValidationError

from bitproof.errors import BadInput

STATE = "trainer_state.json"
STATE_VERSION: Final = 2
SUMMARY = "summary.json"
SHARDS = "shards"
UNUSED = "unused"  # the precision of a layer that the watched pass did not call


class Step(BaseModel):
    loss: float  # the mean over the labelled tokens of all ranks and micro batches
    grad_norm: float  # before clipping
    learning_rate: float
    tokens: int  # how many were labelled
    seconds: float


class Stamp(BaseModel):
    """Tells a file that a run wrote from another of the same name."""

    size: int  # bytes
    digest: str


class Identity(BaseModel):
    """Tells a base model by its content, wherever it lies."""

    weights: str  # a digest
    config: dict[str, Any]  # the settings in its config.json
    commit: str | None = None  # of a model from the hub


class LayerUse(BaseModel):
    precision: str  # a recipe, a dtype, or UNUSED
    why: str | None = None  # why it is not quantized
    # Quantized GEMMs in one pass. Null if the backend's kernels are not torch operators.
    forward: int | None = 0
    backward: int | None = 0


class Observed(BaseModel):
    """How the latest steps ran. Only a process that takes a step can know this."""

    ranks: int
    backend: str
    arithmetic: str | None  # native, simulated, emulated or undeclared; null if not quantized
    layers: dict[str, LayerUse]
    # The first summaries lack these two.
    weights: dict[str, int] = {}  # the number of parameters in each precision
    left: dict[str, str] = {}  # why each large weight is not quantized
    gathered_bytes: int  # by one rank, in one forward pass
    compiled_graphs: int
    peak_memory: int  # bytes, of rank 0


class State(BaseModel):
    format_version: Literal[1, 2] = STATE_VERSION
    run: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]  # an id that a resumed run keeps
    saved_at: float = 0
    data: str  # a digest of the samples and of their rows
    weights: Literal["whole", "sharded"] = "whole"
    resumable: bool = True
    global_step: int = 0
    epoch: int = 0  # with `row`, where in the data the next step starts
    row: int = 0
    steps: list[Step] = []
    eval_loss: dict[int, float] = {}  # by step

    # Version 1 lacks the rest, and is read with these defaults.
    first_format_version: int = 1  # of the release that started the run; a resumed run keeps it
    base_model: Identity | None = None
    settings: dict[str, Any] = {}  # of the process that saved it, by dotted key
    observed: Observed | None = None
    files: dict[str, Stamp] = {}  # the checkpoint's other files

    def continues(self, steps: list[Step]) -> bool:
        """Whether the run began with `steps`. Their timings tell apart even equal losses."""
        return bool(steps) and self.steps[: len(steps)] == steps


class Summary(Observed):
    format_version: Literal[1] = 1
    dropped_rows: dict[str, int]
    resumed_from: int  # a step, or 0
    steps: list[Step]
    eval_loss: dict[int, float]
    files: dict[str, Stamp] = {}  # of the saved model; the first summaries lack them


def read_state(folder: Path) -> State:
    try:
        return State.model_validate_json((folder / STATE).read_bytes())
    except OSError as error:
        why = f"cannot read its {STATE}: {error.strerror}"
    except ValidationError as error:
        first = error.errors()[0]
        what = ": ".join([*map(str, first["loc"]), first["msg"]])
        why = f"its {STATE} is not bitproof's, version 1 or {STATE_VERSION}: {what}"
    raise BadInput(f"cannot resume from {folder}: {why}")


def read_summary(output_dir: Path) -> Summary | None:
    """None if the folder has no summary, or has someone else's file of that name."""
    file = output_dir / SUMMARY
    try:
        return Summary.model_validate_json(file.read_bytes()) if file.is_file() else None
    except (OSError, ValidationError):
        return None


def checkpoints(output_dir: Path) -> list[Path]:
    """Everything that is named as a checkpoint, in the order of the names' numbers."""
    found = [f for f in output_dir.glob("*") if re.fullmatch(r"checkpoint-\d+", f.name)]
    return sorted(found, key=lambda folder: int(folder.name.removeprefix("checkpoint-")))
