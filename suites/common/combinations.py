"""The settings of a sharded run, and a covering design over them.

A row is a tuple of words, one for each setting that is not at its default. A case's id holds them
all, so `--case` can name a row that is in no design.
"""

import re
from itertools import combinations, product

import covertable
import torch

from bitproof.harness.plan import param
from bitproof.harness.ranks.meshes import is_grid

IMAGE_TORCH = "2.13.0"
# For each setting, its other values. docs/suites.md lists them.
SETTINGS = [
    {"gather": "the quantized all-gather"},
    {
        "1xN": "a mesh of one replica",
        "Nx1": "a mesh of replicas with one shard each",
        "2xN": "a mesh of two replicas",
        "tp": "tensor parallelism",
    },
    {"each": "an FSDP2 group for each linear layer"},
    {"keep": "reshard_after_forward=False", "pairs": "reshard_after_forward=2"},
    {"dim1": "weights sharded along dimension 1"},
    {"mixed": "param_dtype=bfloat16", "fp16": "param_dtype=float16", "bf16": "shards in bfloat16"},
    {"sum16": "reduce_dtype=bfloat16"},
    {"out32": "output_dtype=float32"},
    {"nocast": "cast_forward_inputs=False"},
    {"offload": "CPU offload"},
    {"ignored": "a frozen layer in ignored_params"},
    {"factor": "set_gradient_divide_factor"},
    {
        "accum": "two micro-batches",
        "nosync": "two micro-batches with one reduction",
        "partial": "two micro-batches with one reduction over replicas",
    },
    {"ckpt": "recomputation", "reent": "reentrant recomputation"},
    {"frozen": "a frozen weight"},
    {"tied": "tied weights"},
    {"unused": "a layer that is never called", "rare": "a layer that every second pass skips"},
    {"twice": "a layer that is called twice", "again": "an FSDP2 group that is called twice"},
    {"reload": "load_state_dict between steps"},
    {"odd": "an odd number of rows"},
]
MEANINGS = {word: meaning for setting in SETTINGS for word, meaning in setting.items()}
# torch 2.13's FSDP2 cannot run these.
_INVALID = [
    ("gather", "pairs"),
    ("gather", "dim1"),
    ("Nx1", "pairs"),
    ("pairs", "dim1"),
    ("partial", "rare"),
]
# Faults of FSDP2 that would hide the rest of a row. So each gets a row of its own.
_ALONE = [("each", "nosync", "unused"), ("each", "reent", "again")]
_NEED_A_GRID = {"2xN", "tp", "pairs"}
OVERRIDES = {"pairs", "dim1", "sum16", "out32", "nocast", "ignored"}  # of `shard`
# These change how a gradient is computed, and not its layout, its dtype or whether there is one.
UNSEEN_BY_CLIPPING = {
    *("each", "keep", "pairs", "mixed", "fp16", "sum16", "out32", "nocast", "factor", "accum"),
    *("nosync", "partial", "ckpt", "reent", "rare", "twice", "again", "reload"),
}


def case_id(backend, variant, row, world):
    return f"combination/{backend.name}-{variant}-{_label(row)}-{world}ranks"


def _label(row):
    return "+".join(row) or "defaults"


def needs_few_pairs(options):
    """A default run on a CPU, with the torch on which `scripts/test-image` runs every pair."""
    is_default = not (options.full or options.backend or options.ranks)
    return is_default and options.device == "cpu" and torch.__version__.startswith(IMAGE_TORCH)


def cases(plan, backend, variants, lacking=(), without=(), *, around=(), has_recipes=False):
    """`variants` has the recipes or the clipping functions by name, which are a setting too.

    `lacking` has the pairs of a variant's name and a word that the backend does not offer. The
    design uses no word of `without`. Given `around`, it keeps only the pairs with those words.
    """
    if not (variants and plan.worlds):
        return []
    least = min(plan.worlds, key=lambda world: (world == 1, world))
    grid = next(filter(is_grid, plan.worlds), None)
    absent = (set() if grid else _NEED_A_GRID) | set(without)
    known = _known(backend, variants, least)
    absent |= {row[0] for row in known if len(row) == 1}
    apart = [*_INVALID, *_ALONE, *lacking, *(row for row in known if len(row) == 2)]
    strength = 3 if plan.options.full else 2
    if (key := f"design/{backend.name}") not in plan.memo:
        rows = design(variants, absent, apart, strength, plan.options.seed)
        if around:  # each variant gets a default row, since a finding may excuse its others
            rows = [*enough_for(around, rows), *((name, ()) for name in variants)]
        plan.memo[key] = rows
    alone = [row for row in _ALONE if absent.isdisjoint(row)]
    rows = [*plan.memo[key], *((next(iter(variants)), row) for row in alone)]
    chosen = [(name, tuple(row), grid if _NEED_A_GRID & set(row) else least) for name, row in rows]
    chosen += _asked_for(plan, backend, variants)
    return [
        param(
            backend,
            variants[name],
            row,
            backend=backend.name,
            recipe=name if has_recipes else None,
            label=f"{name}-{_label(row)}",
            ranks=world,
        )
        for name, row, world in dict.fromkeys(chosen)
    ]


def fatal_findings(backend):
    return [f for f in backend.findings if f.fatal and not f.is_inherited_by(backend.name)]


def _known(backend, variants, world):
    """The words and pairs that are known to kill a rank. They would hide the rest of their row."""
    own = fatal_findings(backend)
    globs = [glob for finding in own for glob in finding.cases if glob.startswith("combination/")]
    rows = [*combinations(MEANINGS, 1), *combinations(MEANINGS, 2)] if globs else []
    return [
        row
        for row in rows
        if any(f.expects(case_id(backend, name, row, world)) for f in own for name in variants)
    ]


def design(variants, absent, apart, strength, seed):
    """Rows in which any `strength` values meet, unless some of them must stay `apart`."""
    factors = [list(variants), *(["", *(w for w in some if w not in absent)] for some in SETTINGS)]
    place = {value: at for at, values in enumerate(factors) for value in values}
    constraints = [
        {
            "operator": "or",
            "conditions": [{"operator": "ne", "left": place[v], "value": v} for v in some],
        }
        for some in apart
        if set(some) <= place.keys() and place[some[0]] != place[some[1]]
    ]
    rows = covertable.make(factors, strength=strength, salt=seed, constraints=constraints)
    return [(name, tuple(filter(None, words))) for name, *words in rows]


def enough_for(words, rows):
    """Few of the rows, with all their values, and with every pair that has one of `words`."""

    def pairs(row):
        name, own = row
        return {*product(set(words) & set(own), (name, *own)), *own, name}

    missing, kept = set().union(*map(pairs, rows)), []
    while missing:
        kept.append(max(rows, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(kept[-1])
    return kept


def _asked_for(plan, backend, variants):
    for text, name in product(plan.options.case, variants):
        pattern = rf"combination/{re.escape(backend.name)}-{name}-([\w+]+)-(\d+)ranks"
        if (found := re.fullmatch(pattern, text)) and int(found[2]) in plan.worlds:
            yield name, tuple(w for w in MEANINGS if w in found[1].split("+")), int(found[2])
