"""The training loop of one rank."""

import math
import os
import resource
import time
import uuid
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from bitproof.devices import manual_seed
from bitproof.errors import BadInput, Failed
from bitproof.parallel.grad_norm import to_local_if_dtensor
from bitproof.train import freezing
from bitproof.train import model as models
from bitproof.train.config.schema import Config
from bitproof.train.data.batches import Batches, MicroBatch, Position, Row
from bitproof.train.data.samples import Data
from bitproof.train.engine import Engine
from bitproof.train.loss import summed_loss
from bitproof.train.optimizer import make_optimizer
from bitproof.train.output import earlier
from bitproof.train.output.checkpoint import Saver
from bitproof.train.output.disk import writing
from bitproof.train.output.folder import Output
from bitproof.train.output.lock import lock
from bitproof.train.output.log import Log
from bitproof.train.output.resume import Resume
from bitproof.train.output.state import STATE_VERSION, Identity, Observed, State, Step, Summary
from bitproof.train.precision import Precision
from bitproof.train.schedule import Schedule
from bitproof.train.xla import XlaEngine


@dataclass(frozen=True)
class Job:
    config: Config
    settings: dict[str, Any]  # for checkpoints: as the user gave them, before any migration
    data: Data
    device: str
    base_model: Identity | None
    resume: Resume | None
    capture: Path | None
    simulate: str | None = None  # the GPU that each rank simulates


class Trainer:
    def __init__(self, job: Job, engine: Engine | XlaEngine, backend: object) -> None:
        self.job = job
        self.engine = engine
        config = self.config = job.config
        engine.lead(self._lock_output)
        data = job.data
        pad = data.tokenizer.pad_token_id
        self.batches = Batches(data.train, config, pad, engine.world, training=True)
        self.held_out = Batches(data.validation, config, pad, engine.world, training=False)
        state = self.state = self._initial_state()
        per_epoch = self.batches.steps_per_epoch
        seen = state.epoch * per_epoch + state.row // self.batches.per_step
        ahead = state.global_step - seen
        self.schedule = Schedule(config, per_epoch, ahead, self.batches.last_step_share)
        self.log = Log(config, state, self.schedule.total, shown=engine.rank == 0)
        self.output = Output(config, state, self.log.say)

        empty = config.fsdp.cpu_ram_efficient_loading and engine.rank > 0
        weights = job.resume.folder if job.resume and state.weights == "whole" else None
        model = models.load_model(config, data.tokenizer, weights, empty=empty)
        if engine.world > 1:
            models.require_every_block(model)
        if engine.rank == 0 and (config.sample_packing or config.eval_sample_packing):
            models.check_isolation(model)
        self.saver = Saver(self.output, engine, model, data.tokenizer)
        self.precision = Precision(config, backend, model, engine.device)
        self.model = engine.prepare(model, self.precision.convert).train()
        self.saver.sharded = self.model
        self.optimizer = make_optimizer(self.model, config)
        self.watcher = self.precision.watcher(capture=bool(job.capture))
        if job.resume:
            self.saver.restore(job.resume.folder, state, self.optimizer)

    def _lock_output(self) -> None:
        """Rank 0 holds the lock, since it is the writer, and may outlive its launcher."""
        self.lock = lock(self.config.output_dir)

    def _initial_state(self) -> State:
        job = self.job
        digest = f"{job.data.train.digest()}-{len(self.batches.rows)}-{self.config.seed}"
        if job.resume is None:
            run = self.engine.lead(lambda: uuid.uuid4().hex)
            state = State(run=run, data=digest, first_format_version=STATE_VERSION)
        elif job.resume.state.data == digest:
            state = job.resume.state.model_copy(deep=True)  # XLA's ranks may be threads
        else:
            raise BadInput(
                f"cannot resume from {job.resume.folder}: it had other data, packing or seed. "
                "To go on with these, give a whole checkpoint as base_model"
            )
        state.format_version = STATE_VERSION
        state.base_model = job.base_model
        state.settings = job.settings
        return state

    def run(self) -> None:
        engine = self.engine
        output = self.output
        start = self.state.global_step
        remaining = max(self.schedule.total - start, 0)
        self._announce()
        if not remaining and engine.lead(output.holds_result):
            self.log.say(f"no step is left, and {output.folder} already has the model and summary")
        else:
            engine.sum([])  # every rank has read the base model, which may now be set aside
            resumed = self.job.resume.folder if self.job.resume else None
            engine.lead(lambda: output.make_room(resumed))
            self._train(remaining)
            self._require_finite_weights()
            summary = self.saver.export(lambda: self._summary(start))
            self.log.precision(summary)
            self.log.finish(summary)
            self.log.say(f"saved in {output.folder}")
        if engine.rank == 0:
            self.lock.release()

    def _train(self, remaining: int) -> None:
        state = self.state
        schedule = self.schedule
        log = self.log
        start = state.global_step
        self.evaluate()
        with log.bar:
            for rows, after in islice(
                self.batches.steps(Position(state.epoch, state.row)), remaining
            ):
                state.steps.append(self.step(rows, first=state.global_step == start))
                state.global_step = len(state.steps)
                state.epoch, state.row = after.epoch, after.row
                log.advance()
                if schedule.logs(state.global_step):
                    log.train(state.epoch + state.row / len(self.batches.rows))
                self._watch_loss()
                self.evaluate()
                if schedule.saves(state.global_step):
                    self._require_finite_weights()
                    state.observed = self._observe()
                    self.saver.save(state, self.optimizer)

    def step(self, rows: list[Row], *, first: bool) -> Step:
        """One optimizer step. The `first` step of a process also counts quantized GEMMs."""
        engine = self.engine
        number = self.state.global_step + 1
        began = time.monotonic()
        tokens = self.batches.labels(rows)
        self.precision.begin_step(number)
        micro_batches = list(self.batches.share(rows, engine.rank))
        if first and self.config.torch_compile:
            self._watch_eager_pass(micro_batches[0], tokens)
        # This seeds dropout and stochastic rounding, so a checkpoint needs no RNG state.
        seeds = np.random.default_rng([self.config.seed, number, engine.rank])
        manual_seed(int(seeds.integers(2**63)))
        losses = []
        for i, batch in enumerate(micro_batches):
            # XLA fuses operators before they run, so there is nothing to watch.
            eager = not self.config.torch_compile and engine.device.type != "xla"
            watched = first and i == 0 and eager
            with self.watcher.watching() if watched else nullcontext():
                losses.append(self.backward(batch, tokens))
        if first:
            self.precision.require_quantized(self.watcher)
            self._save_capture()
        grad_norm = engine.clip(self.model, self.config.max_grad_norm)
        loss = engine.sum(part.item() for part in losses)
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise self._stop(f"at step {number} the loss is {loss}, and the grad norm {grad_norm}")
        rate = self.schedule.learning_rate(number)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        engine.step(self.optimizer)
        self.optimizer.zero_grad()
        took = time.monotonic() - began
        return Step(loss=loss, grad_norm=grad_norm, learning_rate=rate, tokens=tokens, seconds=took)

    def backward(self, batch: MicroBatch, tokens: int) -> Tensor:
        """Returns this micro batch's share of the mean loss over the step's `tokens` labels."""
        share = self.loss(batch) / tokens
        (share * self.engine.loss_scale).backward()
        self.engine.flush()
        return share.detach()

    def loss(self, batch: MicroBatch) -> Tensor:
        batch = self.engine.place(batch)
        return summed_loss(models.logits(self.model, batch), batch.targets, self.config)

    @torch.no_grad()
    def evaluate(self) -> None:
        batches = self.held_out
        step = self.state.global_step
        if not (batches.rows and self.schedule.evaluates(step)) or step in self.state.eval_loss:
            return
        self.model.eval()
        own = []
        with torch.compiler.set_stance("force_eager"):
            for batch in batches.share(batches.rows, self.engine.rank):
                part = self.loss(batch)
                self.engine.flush()
                own.append(part.item())
        self.model.train()
        loss = self.engine.sum(own) / batches.labels(batches.rows)
        if not math.isfinite(loss):
            raise self._stop(f"at step {step} the validation loss is {loss}")
        self.state.eval_loss[step] = loss
        self.log.evaluation(loss)

    def _watch_eager_pass(self, batch: MicroBatch, tokens: int) -> None:
        """Compiled code cannot be watched, so this watches an extra eager pass, and undoes it."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with self.watcher.watching():
            self.backward(batch, tokens)
        self.optimizer.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)

    def _save_capture(self) -> None:
        """Writes the file of `--capture`: the watched tensors, and their layers' parameters."""
        if file := self.job.capture:
            weights = self.engine.whole_weights(self.model, file.parent)
            self.engine.lead(lambda: self._write_capture(weights, file))

    def _write_capture(self, weights: dict[str, Tensor], file: Path) -> None:
        layers = self.watcher.captured
        parameters = {k: v for k, v in weights.items() if k.rpartition(".")[0] in layers}
        tensors = self.watcher.tensors | parameters
        with writing(file):
            if os.path.lexists(file):
                self.log.say(f"the earlier {file} is kept as {earlier.set_file_aside(file)}")
            save_file({k: v.contiguous() for k, v in tensors.items()}, file)

    def _watch_loss(self) -> None:
        limit = self.config.loss_watchdog_threshold
        patience = self.config.loss_watchdog_patience
        if limit and sum(step.loss > limit for step in self.state.steps[-patience:]) == patience:
            raise self._stop(f"the loss was over loss_watchdog_threshold for {patience} steps")

    @torch.no_grad()
    def _require_finite_weights(self) -> None:
        own = (to_local_if_dtensor(weight) for weight in self.model.parameters())
        if self.engine.sum(not weight.isfinite().all() for weight in own):
            raise self._stop(f"after step {self.state.global_step} some weights are not finite")

    def _stop(self, why: str) -> Failed:
        return Failed(f"{why}. Stopped: earlier checkpoints in {self.config.output_dir} are kept")

    def _announce(self) -> None:
        batches = self.batches
        self.log.say(
            f"{self.schedule.total} steps of {batches.per_step} rows on {self.engine.world} "
            f"rank(s), {batches.steps_per_epoch} in an epoch of {len(batches.rows)} rows"
            + (f", less {batches.left_out} that fill no step" if batches.left_out else "")
        )
        if patterns := self.config.unfrozen_parameters:
            self.log.say(freezing.describe(self.model, patterns))
        if self.job.resume:
            self.log.say(f"resuming from {self.job.resume.folder}")

    def _observe(self) -> Observed:
        device = self.engine.device
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return Observed(
            ranks=self.engine.world,
            backend=self.config.backend,
            arithmetic=self.precision.arithmetic(device),
            layers=self.precision.uses(self.watcher),
            weights=self.precision.weights,
            left=self.precision.left,
            gathered_bytes=self.watcher.gathered,
            compiled_graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"],
            peak_memory=torch.cuda.max_memory_allocated() if device.type == "cuda" else host,
        )

    def _summary(self, start: int) -> Summary:
        """A process that took no step saw no layer run, so it repeats what the run recorded."""
        state = self.state
        observed = self._observe()
        if state.global_step == start:
            written = self.output.own_summary()
            if written and len(written.steps) == start:
                observed = written
            else:
                observed = state.observed or written or observed.model_copy(update={"layers": {}})
        return Summary(
            **observed.model_dump(include=set(Observed.model_fields)),
            dropped_rows=self.job.data.dropped,
            resumed_from=start,
            steps=state.steps,
            eval_loss=state.eval_loss,
        )
