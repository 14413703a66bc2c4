"""Rank 0's output to the terminal and to TensorBoard."""

import math
import os
import re
import socket
import statistics
import time
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from bitproof.quant import shares
from bitproof.train.config.schema import Config
from bitproof.train.output.disk import writing
from bitproof.train.output.folder import EVENTS
from bitproof.train.output.state import UNUSED, State, Summary


class Log:
    def __init__(self, config: Config, state: State, total: int, *, shown: bool) -> None:
        self.state = state
        self.total = total
        self.logged = state.global_step  # the last step that was logged
        self.console = Console(quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        self.bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self.console,
            transient=True,
            disable=not (shown and self.console.is_terminal),
        )
        self.task = self.bar.add_task("training", total=total, completed=state.global_step)
        self.began = time.monotonic()
        self.board = _Board(config.output_dir) if shown and config.use_tensorboard else None

    def say(self, text: str) -> None:
        self.console.print(text)

    def advance(self) -> None:
        self.bar.update(self.task, completed=self.state.global_step)

    def train(self, epoch: float) -> None:
        steps = self.state.steps[self.logged :]
        self.logged = self.state.global_step
        last = steps[-1]
        loss = statistics.fmean(step.loss for step in steps)
        self._scalars("train", loss=loss, ppl=_perplexity(loss), epoch=epoch)
        self._scalars("train", grad_norm=last.grad_norm, learning_rate=last.learning_rate)
        self.say(
            f"step {self.logged}/{self.total}: loss {loss:.4f}, grad norm {last.grad_norm:.4g}, "
            f"learning rate {last.learning_rate:.3g}, {last.seconds:.2f} s"
        )

    def evaluation(self, loss: float) -> None:
        self._scalars("eval", loss=loss, ppl=_perplexity(loss))
        self.say(f"step {self.state.global_step}/{self.total}: validation loss {loss:.4f}")

    def finish(self, summary: Summary) -> None:
        loss = statistics.fmean(step.loss for step in summary.steps)
        self._scalars("train", train_loss=loss, train_runtime=time.monotonic() - self.began)
        seconds = statistics.median(step.seconds for step in summary.steps[1:] or summary.steps)
        self.say(
            f"{len(summary.steps)} steps: mean loss {loss:.4f}, {seconds:.2f} s a step, "
            f"peak memory {summary.peak_memory / 2**30:.2f} GiB on rank 0"
        )

    def precision(self, summary: Summary) -> None:
        layers, how = summary.layers, f"{summary.backend}, {summary.arithmetic}"
        alike = defaultdict(list)
        for name, use in layers.items():
            alike[use.precision, use.why].append(name)
        for (precision, why), names in alike.items():
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)
            which = f"{', '.join(names if len(names) == 1 else kinds)}: {why}" if why else how
            ran = "did not run" if precision == UNUSED else f"ran in {precision}"
            self.say(f"{len(names)} of {len(layers)} linear layers {ran} ({which})")
        listed = {*layers, *(f"{name}.weight" for name in layers)}
        others = {name: why for name, why in summary.left.items() if name not in listed}
        for line in shares.describe(summary.weights, others):
            self.say(line)

    def _scalars(self, group: str, **values: float) -> None:
        if self.board:
            tagged = {f"{group}/{name}": value for name, value in values.items()}
            self.board.add(self.state.global_step, tagged)


class _Board:
    """A TensorBoard event file, which is created by the first value.

    torch's `SummaryWriter` writes from a thread, where a full disk would print a traceback.
    """

    def __init__(self, output_dir: Path) -> None:
        host = socket.gethostname()
        folder = output_dir / EVENTS / f"{time.strftime('%b%d_%H-%M-%S')}_{host}"
        self.file = folder / f"events.out.tfevents.{int(time.time())}.{host}.{os.getpid()}"

    def add(self, step: int, values: dict[str, float]) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        with writing(self.file.parent):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("ab") as stream:
                records = RecordWriter(stream)
                if stream.tell() == 0:
                    header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
                    records.write(header.SerializeToString())
                records.write(event.SerializeToString())


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 88))  # TensorBoard stores float32, where e^89 overflows
