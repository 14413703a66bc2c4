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

from bitproof.train.config import Config
from bitproof.train.samples import Samples

IGNORED = -100
Row = list[int]  # the samples that share one row of a batch


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    row: int = 0


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    position_ids: Tensor  # restart with each sample, which keeps attention inside it
    targets: Tensor  # the next token, or IGNORED

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(*(tensor.to(device) for tensor in vars(self).values()))


def pack(lengths: NDArray[np.int64], config: Config) -> list[Row]:
    """First-fit decreasing within each group, or next-fit in order."""
    rows: list[Row] = []
    in_order = config.sample_packing_sequentially
    for start in range(0, len(lengths), config.sample_packing_group_size):
        group = lengths[start : start + config.sample_packing_group_size]
        free, first = np.full(len(group) + 1, config.sequence_len, np.int32), len(rows)
        for i in range(len(group)) if in_order else np.argsort(-group, kind="stable").tolist():
            used, size = len(rows) - first, int(group[i])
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
        self.samples, self.config, self.pad, self.world = samples, config, pad, world
        packed = config.sample_packing if training else config.eval_sample_packing
        self.rows = pack(samples.lengths, config) if packed else [[i] for i in range(len(samples))]
        self.micro = config.micro_batch_size if training else config.eval_batch_size or 1
        self.per_step = self.micro * world * (config.gradient_accumulation_steps if training else 1)
        # As in axolotl, an epoch of packed rows ends with its last full step.
        whole = packed and training and len(self.rows) // self.per_step
        self.steps_per_epoch = whole or math.ceil(len(self.rows) / self.per_step)
        self.left_out = len(self.rows) - whole * self.per_step if whole else 0
        self.shuffled = training and not (packed and config.sample_packing_sequentially)

    def order(self, epoch: int) -> list[int]:
        if not self.shuffled:
            return list(range(len(self.rows)))
        return np.random.default_rng([self.config.seed, epoch]).permutation(len(self.rows)).tolist()

    def steps(self, start: Position) -> Iterator[tuple[list[Row], Position]]:
        """Without end: the rows of each step, and the position after it."""
        epoch, row = start.epoch, start.row
        while True:
            order, end = self.order(epoch), len(self.rows) - self.left_out
            for first in range(row, end, self.per_step):
                last = first + self.per_step
                after = Position(epoch, last) if last < end else Position(epoch + 1)
                yield [self.rows[i] for i in order[first:last]], after
            epoch, row = epoch + 1, 0

    def labels(self, rows: list[Row]) -> int:
        return sum(int(self.samples.labelled[self.samples.span(i)].sum()) for r in rows for i in r)

    def share(self, rows: list[Row], rank: int) -> Iterator[MicroBatch]:
        """Every rank gets as many micro batches, with empty rows where the step is short."""
        for first in range(0, len(rows), self.micro * self.world):
            own = rows[first + rank * self.micro :][: self.micro]
            yield self.collate(own + [[]] * (self.micro - len(own)))

    def collate(self, rows: list[Row]) -> MicroBatch:
        samples, width = self.samples, self.config.sequence_len
        if not self.config.pad_to_sequence_len:  # whole blocks, for kernels that need them
            longest = max(int(samples.lengths[row].sum()) for row in rows)
            width = min(width, 32 * max(math.ceil(longest / 32), 1))
        ids, targets = np.full((len(rows), width), self.pad), np.full((len(rows), width), IGNORED)
        positions = np.empty_like(ids)
        for r, row in enumerate(rows):
            at = last = 0
            for span in map(samples.span, row):
                tokens, last = samples.tokens[span], at
                at += len(tokens)
                ids[r, last:at], positions[r, last:at] = tokens, np.arange(len(tokens))
                targets[r, last : at - 1] = np.where(samples.labelled[span], tokens, IGNORED)[1:]
            positions[r, at:] = np.arange(at, width) - last  # padding follows, so none sees it
        return MicroBatch(*map(torch.from_numpy, (ids, positions, targets)))
