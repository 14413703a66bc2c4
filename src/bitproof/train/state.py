"""What a run records: trainer_state.json in each checkpoint, and summary.json at the end."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from bitproof.errors import BadInput
from bitproof.train.config import Config

STATE = "trainer_state.json"
SUMMARY = "summary.json"


class Step(BaseModel):
    loss: float  # the mean over the labelled tokens of all ranks and micro batches
    grad_norm: float  # before clipping
    learning_rate: float
    tokens: int  # how many were labelled
    seconds: float


class State(BaseModel):
    format_version: Literal[1] = 1
    run: str  # an id that a resumed run keeps
    saved_at: float = 0
    data: str  # a digest of the samples and of their rows
    weights: Literal["whole", "sharded"] = "whole"
    resumable: bool = True
    global_step: int = 0
    epoch: int = 0  # with `row`, where in the data the next step starts
    row: int = 0
    steps: list[Step] = []
    eval_loss: dict[int, float] = {}  # by step


class LayerUse(BaseModel):
    precision: str  # a recipe, or a dtype
    why: str | None = None  # why it is not quantized
    # Quantized GEMMs in one pass. Null if the backend's kernels are not torch operators.
    forward: int | None = 0
    backward: int | None = 0


class Summary(BaseModel):
    format_version: Literal[1] = 1
    ranks: int
    backend: str
    arithmetic: str | None  # native, emulated or undeclared; null if nothing was quantized
    layers: dict[str, LayerUse]
    gathered_bytes: int  # by one rank, in one forward pass
    compiled_graphs: int
    peak_memory: int  # bytes, of rank 0
    dropped_rows: dict[str, int]
    resumed_from: int  # a step, or 0
    steps: list[Step]
    eval_loss: dict[int, float]


def read_state(folder: Path) -> State:
    try:
        return State.model_validate_json((folder / STATE).read_bytes())
    except OSError as error:
        why = f"cannot read its {STATE}: {error.strerror}"
    except ValidationError as error:
        first = error.errors()[0]
        why = f"its {STATE} is not bitproof's, version 1: {first['loc']} {first['msg']}"
    raise BadInput(f"cannot resume from {folder}: {why}")


def checkpoints(output_dir: Path) -> list[Path]:
    return [f for f in output_dir.glob("*") if re.fullmatch(r"checkpoint-\d+", f.name)]


def resume_point(config: Config) -> Path | None:
    """The checkpoint to resume from, if any.

    Auto-resume goes by the time of saving, since an earlier run may have left higher step numbers.
    """
    folder = config.resume_from_checkpoint
    if folder is None and config.auto_resume_from_checkpoints:
        found = checkpoints(config.output_dir)
        folder = max(found, key=lambda folder: read_state(folder).saved_at, default=None)
    if folder and not read_state(folder).resumable:
        raise BadInput(f"cannot resume from {folder}: it was saved with save_only_model")
    return folder
