"""The rows of each check: its shapes, derived from the world size.

Each function takes (recipe, world, full) and yields (label, row). The label is a part of the case's
id, and the id seeds the case's inputs.
"""

from collections import defaultdict, namedtuple
from dataclasses import dataclass
from itertools import count, product

from shards import spans

from bitproof.harness.ranks.meshes import is_grid
from bitproof.recipes import transposes

# batch, hidden, out
NVFP4_SIZES = [(64, 128, 128), (128, 128, 128), (128, 256, 256)]
LARGE_SIZES = [(512, 1024, 768), (512, 256, 1024), (2048, 2048, 2048)]
COLUMNS = 160  # whole blocks of 16 and of 32, and a short one of 128
NVFP4_BLOCK = 16  # a shard of the columnwise copy must hold whole blocks

Place = namedtuple("Place", ["backend", "recipe", "world", "label", "row"])


def in_turns(places):
    """Enough of them that each backend runs each row under every recipe and on every world size.

    More ranks cost more. So a row runs once on each larger size, where the recipes take turns from
    row to row, and its other recipes run on the smallest.
    """
    by_row = defaultdict(dict)
    for at, (backend, recipe, world, label, row) in enumerate(places):
        by_row[backend.name, getattr(row, "kind", label)][recipe.name, world] = at
    kept = set()
    for start, own in enumerate(by_row.values()):
        recipes, worlds = (list(dict.fromkeys(side)) for side in zip(*own, strict=True))
        worlds += [min(worlds)] * (len(recipes) - len(worlds))
        for turn, world in enumerate(worlds, start):
            kept.add(own[recipes[turn % len(recipes)], world])
    return [places[at] for at in sorted(kept)]


@dataclass(frozen=True)
class Gather:
    role: str  # "weight", or "input", which stands for grad_output too
    rows: int  # of the whole tensor
    columns: int = COLUMNS
    needs_peers: bool = False  # one rank alone has nothing of this row to show


def gathers(recipe, world, full):
    totals = {
        "whole_blocks": 128 * world,
        "cut_blocks": 48 * world,
        "short_last": 32 * world - 1,
        "ragged": 22 * world - 1,
        "empty_last": world - 1,
    }
    for (name, rows), role in product(totals.items(), ("input", "weight")):
        if role == "input" or recipe.weight != recipe.input:
            yield f"{role}-{name}", Gather(role, rows, needs_peers=name == "empty_last")
    if COLUMNS % (recipe.input.tile[1] or 1):  # Transformer Engine gathers only whole tiles
        yield "input-whole_tiles", Gather("input", 128 * world, columns=256)


def mesh_dims(recipe, world, full):
    return [(name, name) for name in ("dp", "tp") if is_grid(world)]


@dataclass(frozen=True)
class ParallelLayer:
    kind: tuple  # the same at every world size, unlike the label
    style: str  # "column" or "row"
    batch: int
    hidden: int
    out: int
    steps: int = 2
    needs_peers: bool = False


def parallel_layers(recipe, world, full):
    even = 128 * world, 32 * world, 48 * world
    uneven = 32 * world - 1, *(_with_no_empty_shard(n, world) for n in (32 * world + 1, 130))
    options = {even: ("even", {}), uneven: ("uneven", {"needs_peers": True})}
    if world & (world - 1) == 0:
        for size in NVFP4_SIZES * (recipe.name == "nvfp4"):
            options.setdefault(_in_whole_blocks(size, world), (size, {}))
        for size in LARGE_SIZES * full:
            options.setdefault(_in_whole_blocks(size, world), (size, {"steps": 1}))
    for style, (size, (name, more)) in product(("column", "row"), options.items()):
        label = f"{style}-{'x'.join(map(str, size))}"
        yield label, ParallelLayer((style, name), style, *size, **more)


def _with_no_empty_shard(least, world):
    """The smallest size from `least` up of which the last rank gets a part."""
    return next(size for size in count(least) if spans(size, world)[-1].start < size)


def _in_whole_blocks(size, world):
    """Each dimension, rounded up until every rank's part of it is whole NVFP4 blocks."""
    return tuple(length + -length % (NVFP4_BLOCK * world) for length in size)


@dataclass(frozen=True)
class FsdpLayer:
    out: int
    dtype: str = "fp32"  # of the gather and the activations; shards are float32
    bias: bool = True
    hsdp: bool = False
    recompute: bool = False
    reshard_after_forward: bool = True
    offload: bool = False
    needs_peers: bool = False


def fsdp_layers(recipe, world, full):
    """A default run has 2, 3 and 4 ranks, and so at quick level those three share some rows."""
    even = 128 * world
    every_row = full or world not in (2, 3, 4)
    yield "whole_blocks", FsdpLayer(even)
    yield "cut_blocks", FsdpLayer(48 * world)
    yield "bf16", FsdpLayer(even, dtype="bf16")
    if every_row or world == 3:
        yield "uneven", FsdpLayer(22 * world - min(world - 1, 2), needs_peers=True)
        # Two ranks cannot share a byte of a columnwise copy.
        if transposes(recipe.weight) or recipe.weight.format.codes_per_byte == 1:
            yield "empty_shard", FsdpLayer(world - 1, needs_peers=True)
    if every_row or world == 2:
        yield "no_bias", FsdpLayer(even, bias=False)
        yield "no_reshard", FsdpLayer(even, reshard_after_forward=False)
        yield "recompute", FsdpLayer(even, recompute=True)
        yield "offload", FsdpLayer(even, offload=True)
    if is_grid(world):
        yield "hsdp", FsdpLayer(even, hsdp=True)


def queued_layers(recipe, world, full):
    """The width of the layers. A default run needs only its first size."""
    if full or world not in (3, 4):
        yield "four_groups", 128 * world
