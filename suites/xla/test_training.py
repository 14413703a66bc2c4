"""Sharded training on XLA devices equals unsharded training, and survives a checkpoint."""

import math

import numpy as np
import on_ranks
import pytest
import torch
from models import HIDDEN, MICRO, ROWS, STEPS, WIDTH, Block, draw, train_unsharded
from test_arguments import equal

from bitproof import oracle
from bitproof.devices import xla_platform
from bitproof.judge.check import Mismatch
from bitproof.oracle import bounds
from bitproof.parallel.xla_fsdp import consolidate
from bitproof.recipes import RECIPES

WRAP = {"auto_wrap_policy": {Block}}
RECOMPUTE = {"activation_checkpointing_policy": {Block}}
MAX_NORM = 0.25  # below every step's norm
GEMMS = 10  # on the way to a gradient: the model's five linear layers, forward and backward
TPU_BITS = 22  # of a float32 product at torch-xla's `highest` precision, by its documentation
# The strategy's options, the order of the norm, and whether micro-batches skip the gradient sync.
SETUPS = {
    "one_unit": ({}, 2.0, False),
    "flattened": (WRAP | {"flatten_parameters": True}, 2.0, False),
    "recomputed": (WRAP | RECOMPUTE, 2.0, False),
    "recomputed_unwrapped": (RECOMPUTE, 2.0, False),
    "no_sync": (WRAP, 2.0, True),
    "inf_norm": (WRAP, math.inf, False),
    "bf16": (WRAP | {"precision": "bf16-true"}, 2.0, False),
}


def relative_tolerance(world, bf16):
    """How far a norm or the weights' movement may be from float64 training.

    This is a choice, guided by counting roundings. It is not a proven bound.
    """
    # Each GEMM counts as a sum of HIDDEN terms, and wgrad also sums over all rows of the step.
    terms = GEMMS * HIDDEN + MICRO * world * ROWS
    bits = TPU_BITS if xla_platform() == "TPU" else bounds.FLOAT32_BITS
    tolerance = STEPS * bounds.summation_error(terms, bits)
    if bf16:  # each GEMM rounds its weight and its result to bf16, by at most 2^-8 each
        tolerance += 2 * GEMMS * 2.0**-8
    return tolerance


def norm_of(arrays):
    return np.linalg.norm(np.concatenate([array.ravel() for array in arrays]))


def compare(check, xla_ranks, strategy, world, folder, rng, options, p, no_sync):
    weights, batches = draw(rng, world)
    work = strategy, options, weights, batches, folder, MAX_NORM, p, no_sync
    seen = xla_ranks.run(world, on_ranks.train, *work)
    want, norms = train_unsharded(weights, batches, MAX_NORM, p)
    bf16 = options.get("precision") == "bf16-true"
    relative = relative_tolerance(world, bf16)
    for rank, own in enumerate(seen):
        error = np.max(np.abs(np.array(own["norms"]) / norms - 1))
        check.at_most("relative error of the norm", error, relative, f"On rank {rank}")
        equal(check, "compute dtype", own["dtypes"], {torch.bfloat16 if bf16 else torch.float32})
        equal(check, "precision of float32 matmuls", own["matmuls"], "highest")
        equal(check, "process-wide dtypes", own["environment"], [])
        equal(check, "FSDP units", own["units"], 3 if "auto_wrap_policy" in options else 1)
        passes = 2 if "activation_checkpointing_policy" in options else 1
        equal(check, "forward passes of a block", own["calls"], passes * STEPS * MICRO)
        # FSDP may pad each shard to a multiple of 128 elements.
        most = sum(math.ceil(w.size / world / 128) * 128 for w in weights.values())
        check.at_most("elements on a rank", own["elements"], most, "They are not sharded")
    (got,) = consolidate(folder).values()
    equal(check, "saved names", sorted(got), sorted(want))
    for name, value in want.items():
        check.output(f"consolidated {name}", got[name].numpy(), value, same_dtype=False)
    error = norm_of(got[name].numpy() - want[name] for name in want)
    moved = norm_of(weights[name] - want[name] for name in want)
    size = norm_of(want.values())
    # Each step also rounds the weights themselves to float32.
    check.at_most("weights against unsharded", error, relative * moved + STEPS * bounds.UNIT * size)


def test_training(check, xla_ranks, strategy, world, tmp_path, rng):
    compare(check, xla_ranks, strategy, world, tmp_path / "saved", rng, WRAP, 2.0, False)


@pytest.mark.once
@pytest.mark.parametrize("setup", SETUPS)
def test_options(check, xla_ranks, strategy, world, setup, tmp_path, rng):
    compare(check, xla_ranks, strategy, world, tmp_path / "saved", rng, *SETUPS[setup])


def test_resume(check, xla_ranks, strategy, world, tmp_path, rng):
    """A run resumes bit for bit, with its momentum, when the model's key is not "model"."""
    work = strategy, WRAP, *draw(rng, world), tmp_path / "saved"
    for own in xla_ranks.run(world, on_ranks.resume, *work):
        if isinstance(own, str):
            raise Mismatch(f"the checkpoint does not load: {own}")
        unbroken, resumed, rest = own
        for want, got in zip(unbroken, resumed, strict=True):
            check.same_bits("shards after resuming", got, want)
        equal(check, "what else was saved", rest, {"note": "x"})


def test_cluster(check, xla_ranks, strategy, world):
    seen = xla_ranks.run(world, on_ranks.cluster, strategy)
    # A TPU may number its chips in another order than its processes.
    equal(check, "local ranks", sorted(own["local_rank"] for own in seen), list(range(world)))
    for rank, own in enumerate(seen):
        equal(check, "ranks and world size", own["ranks"], (rank, 0, world))
        equal(check, "all_gather", own["all_gather"], list(range(1, world + 1)))
        equal(check, "all_reduce", own["all_reduce"], (world + 1) / 2)
        equal(check, "broadcast", own["broadcast"], f"from {world - 1}")


@pytest.mark.once
def test_nonfinite(check, xla_ranks, strategy, world, rng):
    errors = xla_ranks.run(world, on_ranks.nonfinite, strategy, *draw(rng, world))
    check.at_most("ranks that clipped by a NaN", sum("non-finite" not in e for e in errors), 0)


@pytest.mark.once
def test_optimizer_before_wrapping(check, xla_ranks, strategy, world):
    errors = xla_ranks.run(world, on_ranks.early_optimizer, strategy)
    check.at_most("ranks that took it", sum("does not seem" not in e for e in errors), 0)


@pytest.mark.once
def test_quantized_layer(check, xla_ranks, strategy, world, rng):
    """A sharded quantized layer gives the oracle's product."""
    recipe = RECIPES["current"]
    w = rng.standard_normal((HIDDEN, WIDTH)).astype(np.float32)
    x = rng.standard_normal((world, ROWS, WIDTH)).astype(np.float32)
    for rank, y in enumerate(xla_ranks.run(world, on_ranks.quantized, strategy, recipe, w, x)):
        operands = oracle.quantize(x[rank], recipe.input), oracle.quantize(w, recipe.weight)
        error = bounds.summation_error(WIDTH, bounds.FLOAT32_BITS)
        check.within("y", y, bounds.product(*operands, error).rounded(np.float32))
