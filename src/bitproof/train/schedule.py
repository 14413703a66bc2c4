"""The learning rate of each step, and when to log, evaluate and save. Steps count from 1."""

import math
from dataclasses import dataclass

from bitproof.train.config.schema import Config


@dataclass(frozen=True)
class Schedule:
    config: Config
    per_epoch: int  # steps
    # The step count minus the steps that the data read so far would take at this batch size.
    # It is 0 unless a run resumes with another batch size.
    ahead: int = 0
    last_step_share: float = 1  # how full the last step of an epoch is

    @property
    def total(self) -> int:
        return self.config.max_steps or self._by_epochs

    @property
    def _by_epochs(self) -> int:
        """As in axolotl, only the whole run is rounded: down if it is packed, and otherwise up."""
        config = self.config
        if config.rules.whole_epochs:
            steps = math.ceil(round(config.num_epochs * self.per_epoch, 9))
        elif config.sample_packing:
            steps = math.floor(round(config.num_epochs * self.per_epoch, 9))
        else:
            epoch = self.per_epoch - 1 + self.last_step_share
            steps = math.ceil(round(config.num_epochs * epoch, 9))
        return max(steps, 1) + self.ahead

    @property
    def warmup(self) -> int:
        config = self.config
        steps, ratio = config.warmup_steps, config.warmup_ratio
        if config.lr_scheduler == "constant":
            return 0
        # axolotl takes its share of num_epochs, even where max_steps makes the run longer.
        of_total = config.rules.warmup_of_max_steps or config.pretraining_dataset
        length = self.total if of_total else min(self.total, self._by_epochs)
        if ratio is not None and steps is None:
            steps = int(ratio * length)
        elif steps is None:
            steps = min(int(0.03 * length), 100)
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
        floor = config.cosine_min_lr_ratio
        end = self.total
        if config.cosine_constant_lr_ratio and (floor or config.rules.cosine_ends_early):
            end = int(self.total * config.cosine_constant_lr_ratio)
        progress = min((done - self.warmup) / max(end - self.warmup, 1), 1)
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
        if per_epoch and not self.config.rules.whole_epochs:
            # As in axolotl, this is a share of the run, even where max_steps sets its length.
            share = 1 / (per_epoch * self.config.num_epochs)
            every = share if share < 1 else None
        if every:
            return step % math.ceil(every if every >= 1 else round(every * self.total, 9) or 1) == 0
        times = per_epoch or 1
        done = step - self.ahead
        return done * times // self.per_epoch > (done - 1) * times // self.per_epoch
