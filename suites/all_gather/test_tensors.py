"""Shards quantized and then gathered have the bits of the whole tensor quantized by the oracle."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch.distributed as dist
from rows import COLUMNS, gathers, mesh_dims
from shards import skip_without_peers, spans, unequal

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.backends.protocol import SupportsAllGather
from bitproof.harness.ranks.meshes import line, two_rows
from bitproof.judge.backend import from_backend
from bitproof.judge.quantizer import check_quantized


def test_available(reason):
    """Puts the reason for each recipe that does not run into the report."""
    raise Unsupported(reason)


def check_gathers(check, backend, specs, mesh, tensors):
    """Every gather comes before any comparison, so that a wrong result leaves no rank waiting."""
    rank = mesh.get_local_rank()
    gather = backend.require(SupportsAllGather).all_gather
    results = [
        (x, spec, col, gather(backend.tensor(x[spans(len(x), mesh.size())[rank]]), spec, mesh, col))
        for x, spec, col in product(tensors, dict.fromkeys(specs), (False, True))
    ]
    for x, spec, columnwise, q in results:
        got = from_backend(q, spec)
        with check.explaining(partial(nan_was_dropped, x, got, columnwise)):
            check_quantized(check, x, got, columnwise=columnwise, findings=backend.findings)


def nan_was_dropped(x, got, columnwise):
    """A MAX over ranks may drop a NaN, and with it the amax of all that rank's rows."""
    if not (nans := np.isnan(x.astype(np.float32))).any() or got.spec.tile != (None, None):
        return None
    decoded = got.exact().T if columnwise else got.exact()
    # Those rows may then be clipped, to the amax of the others.
    top = np.nanmax(np.abs(decoded))
    want = np.clip(x.astype(np.float32), -top, top)
    want[nans] = 0
    rounded = oracle.quantize(want, got.spec).exact()
    is_an_amax = np.isclose(np.abs(x.astype(np.float32)), top, rtol=1e-6).any()
    fits = is_an_amax and np.allclose(decoded[~nans], rounded[~nans], rtol=1e-6, atol=0)
    return "Its scale is that of the elements that are not NaN" if fits else None


def draw(rng, rows, world, rising=True, columns=COLUMNS):
    """Multiples of 1/8, so that the Hadamard sum is exact in any order."""
    x = unequal(rng, (rows, columns), world, rising=rising, dtype=np.float32)
    return (np.round(x * 8) / 8).astype(oracle.BF16)


@pytest.mark.rows.with_args(gathers)
def test_gather(check, backend, recipe, row, rng):
    skip_without_peers(row)
    mesh = line(backend.device.type)
    specs = [recipe.weight] if row.role == "weight" else [recipe.input, recipe.grad_output]
    tensors = [draw(rng, row.rows, mesh.size(), rising, row.columns) for rising in (True, False)]
    check_gathers(check, backend, specs, mesh, tensors)


@pytest.mark.rows.with_args(lambda *_: [("nan", np.nan), ("inf", -np.inf), ("zeros", 0)])
def test_gather_special(check, backend, recipe, row, rng):
    """The special values are in the first rank's shard, and then in the last rank's."""
    mesh = line(backend.device.type)
    tensors = []
    for rows in (slice(0, 48), slice(-48, None)):
        tensors.append(draw(rng, 48 * mesh.size(), mesh.size()))
        tensors[-1][rows][... if row == 0 else (5, 7)] = row
    check_gathers(check, backend, [recipe.weight], mesh, tensors)


@pytest.mark.rows.with_args(mesh_dims)
def test_gather_in_subgroup(check, backend, recipe, row, rng):
    """Each group has its own magnitude, so an amax shared too widely shows too."""
    mesh = two_rows(backend.device.type, "dp", "tp")[row]
    first = min(dist.get_process_group_ranks(mesh.get_group()))
    magnitude = 2.0 ** min(first, 64)  # any larger, and a value could overflow
    x = (draw(rng, 128 * mesh.size(), mesh.size()) * magnitude).astype(oracle.BF16)
    check_gathers(check, backend, recipe.specs, mesh, [x])
