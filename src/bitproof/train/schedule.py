"""The learning rate of each step, and when to log, evaluate and save. Steps count from 1."""

import math
from dataclasses import dataclass

from bitproof.train.config import Config


@dataclass(frozen=True)
class Schedule:
    config: Config
    per_epoch: int  # steps
    # The step count minus the steps that the data read so far would take at this batch size.
    # It is 0 unless a run resumes with another batch size.
    ahead: int = 0

    @property
    def total(self) -> int:
        by_epochs = math.ceil(round(self.config.num_epochs * self.per_epoch, 9))
        return self.config.max_steps or max(by_epochs, 1) + self.ahead

    @property
    def warmup(self) -> int:
        steps, ratio = self.config.warmup_steps, self.config.warmup_ratio
        if self.config.lr_scheduler == "constant":
            return 0
        if not steps and ratio is not None:
            steps = int(ratio * self.total)
        elif steps is None:
            steps = min(int(0.03 * self.total), 100)
        return 2 if steps == 1 else steps

    def learning_rate(self, step: int) -> float:
        """As in transformers: with a warm-up, the first step has a rate of 0."""
        config = self.config
        done = step - 1
        if done < self.warmup:
            return config.learning_rate * done / self.warmup
        if config.lr_scheduler == "linear":
            return config.learning_rate * (self.total - done) / (self.total - self.warmup)
        if config.lr_scheduler != "cosine":
            return config.learning_rate
        end = int(self.total * (config.cosine_constant_lr_ratio or 1))
        progress = min((done - self.warmup) / max(end - self.warmup, 1), 1)
        floor = config.cosine_min_lr_ratio
        return config.learning_rate * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)

    def logs(self, step: int) -> bool:
        every = self.config.logging_steps or min(max(int(0.005 * self.total), 1), 10)
        return self._due(step, every, None)

    def evaluates(self, step: int) -> bool:
        config = self.config
        asked = config.eval_steps or config.evals_per_epoch or config.eval_strategy == "epoch"
        if not asked or config.eval_strategy == "no":
            return False
        return step == 0 or self._due(step, config.eval_steps, config.evals_per_epoch)

    def saves(self, step: int) -> bool:
        config = self.config
        if step == 1 and config.save_first_step:
            return True
        if config.save_strategy == "no":
            return False
        return self._due(step, config.save_steps, config.saves_per_epoch)

    def _due(self, step: int, every: float | None, per_epoch: int | None) -> bool:
        """`every` counts steps, or below 1 is a share of the run. The last step is always due."""
        if step == self.total:
            return True
        if every:
            return step % math.ceil(every if every >= 1 else round(every * self.total, 9) or 1) == 0
        times = per_epoch or 1
        done = step - self.ahead
        return done * times // self.per_epoch > (done - 1) * times // self.per_epoch
