"""Which samples each step sees.

A step's rows depend on the seed and the global batch alone, and not on how ranks and accumulation
divide them. Every rank can therefore count the step's labels for itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitproof.train.config.schema import Config
from bitproof.train.data.samples import Samples

IGNORED = -100
Row = list[int]  # the samples that share one row of a batch


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    row: int = 0


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    position_ids: Tensor  # they restart with each sample, which keeps attention inside it
    targets: Tensor  # the next token, or IGNORED

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(*(tensor.to(device) for tensor in vars(self).values()))


def pack(lengths: NDArray[np.int64], config: Config) -> list[Row]:
    """Packs each group of samples into rows: first-fit decreasing, or next-fit if sequential."""
    rows: list[Row] = []
    in_order = config.sample_packing_sequentially
    for start in range(0, len(lengths), config.sample_packing_group_size):
        group = lengths[start : start + config.sample_packing_group_size]
        free = np.full(len(group) + 1, config.sequence_len, np.int32)  # tokens left in each row
        first = len(rows)
        for i in range(len(group)) if in_order else np.argsort(-group, kind="stable").tolist():
            used = len(rows) - first
            size = int(group[i])
            lowest = max(used - 1, 0) if in_order else 0
            slot = lowest + int(np.argmax(free[lowest : used + 1] >= size))
            if slot == used:
                rows.append([])
            rows[first + slot].append(start + i)
            full = len(rows[first + slot]) == config.sample_packing_bin_size
            free[slot] = 0 if full else free[slot] - size
    return rows


class Batches:
    def __init__(
        self, samples: Samples, config: Config, pad: int, world: int, *, training: bool
    ) -> None:
        self.samples = samples
        self.config = config
        self.pad = pad
        self.world = world
        packed = config.sample_packing if training else config.eval_sample_packing
        self.rows = pack(samples.lengths, config) if packed else [[i] for i in range(len(samples))]
        self.micro = config.micro_batch_size if training else config.eval_batch_size or 1
        self.per_step = self.micro * world * (config.gradient_accumulation_steps if training else 1)
        # As in axolotl, an epoch of packed rows ends with its last full step.
        whole = packed and training and len(self.rows) // self.per_step
        self.steps_per_epoch = whole or math.ceil(len(self.rows) / self.per_step)
        self.left_out = len(self.rows) - whole * self.per_step if whole else 0
        self.last_step_share = (len(self.rows) % self.per_step or self.per_step) / self.per_step
        self.shuffled = training and not config.curriculum_sampling

    def order(self, epoch: int) -> list[int]:
        if not self.shuffled:
            return list(range(len(self.rows)))
        return np.random.default_rng([self.config.seed, epoch]).permutation(len(self.rows)).tolist()

    def steps(self, start: Position) -> Iterator[tuple[list[Row], Position]]:
        """Yields the rows of each step and the position after it, for ever."""
        epoch, row = start.epoch, start.row
        while True:
            order = self.order(epoch)
            end = len(self.rows) - self.left_out
            for first in range(row, end, self.per_step):
                last = first + self.per_step
                after = Position(epoch, last) if last < end else Position(epoch + 1)
                yield [self.rows[i] for i in order[first:last]], after
            epoch, row = epoch + 1, 0

    def labels(self, rows: list[Row]) -> int:
        return sum(int(self.samples.labelled[self.samples.span(i)].sum()) for r in rows for i in r)

    def share(self, rows: list[Row], rank: int) -> Iterator[MicroBatch]:
        """One rank's micro batches. Empty rows fill a short step, so all ranks get equally many."""
        for first in range(0, len(rows), self.micro * self.world):
            own = rows[first + rank * self.micro :][: self.micro]
            yield self.collate(own + [[]] * (self.micro - len(own)))

    def collate(self, rows: list[Row]) -> MicroBatch:
        samples = self.samples
        width = self.config.sequence_len
        if not self.config.pad_to_sequence_len:  # some kernels need whole blocks of 32 tokens
            longest = max(int(samples.lengths[row].sum()) for row in rows)
            width = min(width, 32 * max(math.ceil(longest / 32), 1))
        width += -width % (self.config.pad_to_multiple_of or 1)
        ids = np.full((len(rows), width), self.pad)
        targets = np.full((len(rows), width), IGNORED)
        positions = np.empty_like(ids)
        for r, row in enumerate(rows):
            start = end = 0
            for span in map(samples.span, row):
                tokens = samples.tokens[span]
                start, end = end, end + len(tokens)
                ids[r, start:end] = tokens
                positions[r, start:end] = np.arange(len(tokens))
                targets[r, start : end - 1] = np.where(samples.labelled[span], tokens, IGNORED)[1:]
            # Padding continues the last sample, so the causal mask hides it from every real token.
            positions[r, end:] = np.arange(end, width) - start
        return MicroBatch(*map(torch.from_numpy, (ids, positions, targets)))
