"""Data that differs in magnitude from rank to rank, and sums over ranks."""

import numpy as np
import torch
import torch.distributed as dist

from bitproof.backends import Unsupported
from bitproof.harness.ranks.meshes import hosts
from bitproof.oracle import BF16
from bitproof.oracle.bounds import Estimate


def spans(total, world):
    """Each rank's slice, as FSDP2 and DTensor cut them."""
    most = -(-total // world)
    return [slice(min(r * most, total), min((r + 1) * most, total)) for r in range(world)]


def skip_without_peers(row):
    if row.needs_peers and dist.get_world_size() == 1:
        raise Unsupported("uneven and empty shards need at least 2 ranks")


def unequal(rng, shape, world, *, rising=True, dtype=BF16):
    """Rows grow from rank to rank, or shrink, by factors that are not powers of two."""
    x = rng.standard_normal(shape)
    for rank, rows in enumerate(spans(shape[0], world)):
        x[rows] *= 1 + 4.7 * (rank if rising else world - 1 - rank)
    return x.astype(dtype)


def level(rng, shape, size=1.0):
    """Every row and column holds the amax, so a shard's own amax is that of the whole."""
    x = rng.standard_normal(shape).clip(-4, 4)
    steps = np.arange(max(shape))
    x[steps % shape[0], steps % shape[1]] = 4
    return (size * x).astype(BF16)


def summed_over_ranks(term, parts, dtype):
    """This rank's rows of the sum of every rank's `term`. `parts` has the rows of each rank.

    The sum may be in any order, with a rounding to `dtype` after each addition. The ranks trade
    their terms, so that none has to run the oracle on the operands of all the others.
    """
    both = torch.from_numpy(np.stack([term.value, term.slack], axis=1))
    sent = [both[rows] for rows in parts]
    own = sent[dist.get_rank()]
    received = own.new_empty(len(parts), *own.shape)
    dist.all_to_all_single(
        received.flatten(0, 1),
        torch.cat(sent),
        [len(own)] * len(parts),
        list(map(len, sent)),
        hosts(),
    )
    terms = [Estimate(each[:, 0], each[:, 1]) for each in received.numpy()]
    size = sum(np.abs(e.value) + e.slack for e in terms)
    rounding = Estimate(size, 0 * size).rounded(dtype).slack
    slack = sum(e.slack for e in terms) + 2 * len(terms) * rounding
    return Estimate(sum(e.value for e in terms), slack)
