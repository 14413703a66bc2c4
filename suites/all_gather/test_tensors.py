"""Shards quantized and then gathered have the bits of the whole tensor quantized by the oracle."""

from itertools import product

import numpy as np
import pytest
import torch.distributed as dist
from shards import spans, unequal

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.harness.check import Mismatch
from bitproof.harness.quantizer import describe, wrong_elements
from bitproof.harness.ranks.meshes import is_grid, line, two_rows
from bitproof.harness.subject import from_backend
from bitproof.oracle.tensor import as_matrix
from bitproof.recipes import rotates

COLUMNS = 160


def test_available(reason):
    """Puts the reason for each recipe that does not run into the report."""
    raise Unsupported(reason)


def check_gathers(check, subject, specs, mesh, tensors):
    rank, gather = mesh.get_local_rank(), subject.method("all_gather")
    results = [
        (x, spec, col, gather(subject.tensor(x[spans(len(x), mesh.size())[rank]]), spec, mesh, col))
        for x, spec, col in product(tensors, dict.fromkeys(specs), (False, True))
    ]
    for x, spec, columnwise, q in results:
        name, got = "columnwise" if columnwise else "rowwise", from_backend(q, spec)
        want = oracle.quantize(x, spec, columnwise=columnwise)
        wrong = wrong_elements(check, name, got, want)
        check.measure(name, int(np.count_nonzero(wrong)), 0)
        if wrong.any():
            matrix = as_matrix(x, columnwise)
            matrix = oracle.hadamard(matrix) if columnwise and rotates(spec) else matrix
            raise Mismatch(describe(name, matrix, got, want, wrong))


def draw(rng, rows, world, rising=True):
    """Multiples of 1/8, so that the Hadamard sum is exact in any order."""
    x = unequal(rng, (rows, COLUMNS), world, rising=rising, dtype=np.float32)
    return (np.round(x * 8) / 8).astype(oracle.BF16)


def splits(recipe, world, full):
    rows = {
        "whole_blocks": 128 * world,
        "cut_blocks": 48 * world,
        "short_last": 32 * world - 1,
        "ragged": 22 * world - 1,
        "empty_last": world - 1,
    }
    for (name, count), role in product(rows.items(), ("input", "weight")):
        if role == "input" or recipe.weight != recipe.input:
            yield f"{role}-{name}", (role, count)


@pytest.mark.rows.with_args(splits)
def test_gather(check, subject, recipe, row, rng):
    role, rows = row
    mesh = line(subject.device.type)
    specs = [recipe.weight] if role == "weight" else [recipe.input, recipe.grad_output]
    tensors = [draw(rng, rows, mesh.size(), rising) for rising in (True, False)]
    check_gathers(check, subject, specs, mesh, tensors)


@pytest.mark.rows.with_args(lambda *_: [("nan", np.nan), ("inf", -np.inf), ("zeros", 0)])
def test_gather_special(check, subject, recipe, row, rng):
    """The first rank's shard is the odd one, then the last rank's."""
    mesh, tensors = line(subject.device.type), []
    for rows in (slice(0, 48), slice(-48, None)):
        tensors.append(draw(rng, 48 * mesh.size(), mesh.size()))
        tensors[-1][rows][... if row == 0 else (5, 7)] = row
    check_gathers(check, subject, [recipe.weight], mesh, tensors)


def mesh_dims(recipe, world, full):
    return [(name, name) for name in ("dp", "tp") if is_grid(world)]


@pytest.mark.rows.with_args(mesh_dims)
def test_gather_in_subgroup(check, subject, recipe, row, rng):
    """Each group has its own magnitude, so an amax shared too widely shows too."""
    mesh = two_rows(subject.device.type, "dp", "tp")[row]
    first = min(dist.get_process_group_ranks(mesh.get_group()))
    x = (draw(rng, 128 * mesh.size(), mesh.size()) * 2.0**first).astype(oracle.BF16)
    check_gathers(check, subject, recipe.specs, mesh, [x])
