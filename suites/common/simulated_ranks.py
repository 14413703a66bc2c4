"""Feeds the audit's own checks and exchange with the events of any number of ranks."""

import time
from dataclasses import dataclass

import numpy as np
from torch.distributed import HashStore

from bitproof.audit import events
from bitproof.audit.checks.reader import Reader
from bitproof.audit.exchange import Exchange
from bitproof.audit.layout import Weight

GRID = 2, 8, 8


@dataclass
class Cluster:
    """One step of FSDP with replicas. Each run of `repeats` ranks computes the same terms."""

    world: int
    weights: int = 2
    shards: int = 8
    repeats: int = 1

    def __post_init__(self):
        rng = np.random.default_rng(0)
        count = self.world // self.repeats
        self.values = rng.standard_normal((self.weights, *GRID), np.float32)
        # Each term is a grid and a sketch.
        self.terms = rng.standard_normal((count, self.weights, 3, 8, 8), np.float32)
        self.means = self.terms.mean(axis=0)

    def gradient(self, rank, weight):
        return self.means[weight]

    def events(self, rank):
        layouts = [Weight(f"w{i}", (64, 64), leader=0) for i in range(self.weights)]
        shard, everywhere = rank % self.shards, np.ones(GRID, bool)
        held = everywhere & (np.arange(8) % self.shards == shard)[:, None]

        def part(values, sketch=None):
            return events.Sample(values, held, 1, sketch, str(shard), False, 1 / self.shards)

        yield from (events.StepBegan(1), events.Joined(rank, self.world))
        yield events.PassBegan(1, np.array(rank // self.repeats), from_loss=True)
        for layout, term in zip(layouts, self.terms[rank // self.repeats], strict=True):
            yield events.Term(1, layout, events.Sample(term[:2], everywhere, sketch=term[2]))
        yield events.PassEnded(1, crosses_ranks=self.repeats > 1)
        gradients = []
        for i, layout in enumerate(layouts):
            own = self.gradient(rank, i)
            sample = part(own[:2], own[2] / self.shards)
            gradients.append(events.Gradient(layout, part(self.values[i]), 0, None, True, sample))
        yield from (events.Gradients("SGD", tuple(gradients)), events.StepEnded("cpu", {}))

    def run(self):
        """The first rank's record, and the seconds that each rank spends on the exchange."""
        store, seconds = HashStore(), []
        for rank in reversed(range(self.world)):
            own = []
            reader = Reader(send=lambda _, block, own=own: own.append(block))
            for event in self.events(rank):
                reader.read(event)
            began = time.process_time()
            exchange = Exchange("simulated")
            exchange.connect(store, rank, self.world)
            assert exchange.has("step")
            exchange.send("step", reader.gather(1, own[0], exchange.receive("step")))
            seconds.append(time.process_time() - began)
        reader.conclude()
        return reader.record(), seconds
