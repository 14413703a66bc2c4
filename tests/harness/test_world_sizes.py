"""The suites on ranks suit every world size, and sound backends pass them there."""

from importlib import import_module
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist
from helpers import ROOT, run_suite
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from bitproof.harness.ranks import meshes
from bitproof.parallel.gather import Split, check_exact
from bitproof.parallel.weights import copies_sent
from bitproof.recipes import RECIPES
from bitproof.stored.findings import stock_findings

each_world = pytest.mark.parametrize("world", [*range(1, 17), 34, 64])


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "suites/all_gather")
    return import_module("rows")


def split(total, world):
    return Split.chunks(total, SimpleNamespace(size=lambda: world))


def runnable(function, world):
    """Every recipe's rows at both levels, but for those that are skipped on one rank."""
    for recipe, full in product(RECIPES.values(), (False, True)):
        listed = list(function(recipe, world, full))
        assert len(dict(listed)) == len(listed), "two cases have one id"
        yield from ((recipe, *each) for each in listed if world > 1 or not each[1].needs_peers)


@each_world
def test_the_rows_of_a_gather_are_split_as_their_names_say(rows, world):
    for recipe, label, row in runnable(rows.gathers, world):
        shards = split(row.rows, world)
        assert row.rows > 0
        assert (shards.rows[-1] == 0) == label.endswith("empty_last")
        if not label.endswith(("ragged", "empty_last")):  # these two are there to cut any block
            check_exact(getattr(recipe, row.role), True, shards)


@each_world
def test_the_runtime_takes_every_parallel_layer(rows, world):
    for recipe, label, row in runnable(rows.parallel_layers, world):
        for spec in (recipe.input, recipe.grad_output):
            check_exact(spec, True, split(row.batch, world))
        shards = [split(size, world).rows for size in (row.batch, row.hidden, row.out)]
        assert all(map(all, shards)), f"{label} leaves a rank with nothing"
        assert any(len(set(sizes)) > 1 for sizes in shards) == row.needs_peers, label


@each_world
def test_the_runtime_takes_every_fsdp_layer(rows, world):
    for recipe, label, row in runnable(rows.fsdp_layers, world):
        shards = split(row.out, world // 2 if row.hsdp else world)
        for columnwise in copies_sent(recipe.weight):
            check_exact(recipe.weight, columnwise, shards)
        assert (shards.rows[-1] == 0) == (label == "empty_shard")
        assert (len(set(shards.rows)) > 1) == row.needs_peers, label


@pytest.mark.parametrize("recipes", [["current"], ["current", "mxfp8"], list(RECIPES)], ids=len)
@pytest.mark.parametrize("name", ["gathers", "parallel_layers", "fsdp_layers", "mesh_dims"])
def test_in_turns_each_row_keeps_every_recipe_and_world_size(rows, recipes, name):
    def met(places):
        kinds = [(getattr(own.row, "kind", own.label), own) for own in places]
        return {(kind, side) for kind, own in kinds for side in (own.recipe.name, own.world)}

    backend = SimpleNamespace(name="ours")
    places = [
        rows.Place(backend, RECIPES[recipe], world, *row)
        for recipe, world in product(recipes, (2, 3, 4))
        for row in getattr(rows, name)(RECIPES[recipe], world, False)
    ]
    kept = rows.in_turns(places)
    assert met(kept) == met(places)
    assert len(kept) < len(places) or len(recipes) == 1 or name == "mesh_dims"


def test_the_usual_sizes_keep_their_shapes(rows):
    """A shape is a part of a case's id, by which `diff` matches it with that of an earlier run."""
    shapes = {
        2: "256x64x96 63x65x130 64x128x128 128x128x128 128x256x256",
        3: "384x96x144 95x97x130",
        4: "512x128x192 127x129x130 64x128x128 128x128x128 128x256x256",
    }
    for world, sizes in shapes.items():
        labels = [label for label, _ in rows.parallel_layers(RECIPES["nvfp4"], world, False)]
        assert labels == [f"{s}-{size}" for s, size in product(("column", "row"), sizes.split())]


@pytest.mark.parametrize(
    "case",
    [
        "gather_special/torchao-current-nan",
        "fsdp/torchao-current-no_bias",
        "fsdp/torchao-current-uneven",
        "fsdp/torchao-current-empty_shard",
    ],
)
def test_a_fault_between_ranks_is_not_expected_on_one(case):
    findings = stock_findings()
    worlds = [n for n in range(1, 130) if any(f.expects(f"{case}-{n}ranks") for f in findings)]
    assert worlds == list(range(2, 130))


@pytest.fixture
def last_rank(world):
    """This process stands for the last rank, of a group whose collectives do nothing."""
    dist.init_process_group("fake", rank=world - 1, world_size=world, store=FakeStore())
    yield
    dist.destroy_process_group()
    meshes.line.cache_clear()
    meshes.line_for_offload.cache_clear()
    meshes.two_rows.cache_clear()


@pytest.mark.parametrize("world", range(1, 17))
def test_every_layout_of_gradients_can_be_built(world, last_rank, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "suites/grad_norm")
    layouts = import_module("layouts")
    for name, layout in layouts.LAYOUTS.items():
        if layout.fits(world):
            sizes = [g.size for g in layouts.build(layout, "cpu", np.random.default_rng(0)).local()]
            assert sizes[-1] > 0, name  # `nonfinite` puts its NaN there
            assert (0 in sizes) == (name == "empty_shard"), name


@pytest.mark.parametrize("world", [4])
def test_runs_that_reshard_to_pairs_open_no_further_groups(world, last_rank, monkeypatch):
    def groups_opened():
        before = dist.get_pg_count()
        fully_shard(nn.Linear(4, 4), mesh=mesh, reshard_after_forward=2)
        return dist.get_pg_count() - before

    monkeypatch.setattr(meshes, "_RESHARD_MESHES", {})
    mesh = meshes.line("cpu")
    with meshes.sharing_reshard_meshes():
        assert groups_opened() > 0
        assert groups_opened() == 0
    assert groups_opened() > 0


@pytest.mark.slow
@pytest.mark.parametrize("world", range(1, 9))
@pytest.mark.parametrize(("suite", "peer"), [("grad-norm", "torch"), ("all-gather", "torchao")])
def test_sound_backends_pass(suite, peer, world, tmp_path):
    run = run_suite(tmp_path, "--ranks", world, "--backend", f"bitproof,{peer}", suite=suite)
    assert run.code == 0, run.output
    assert {case.backend for case in run.report.cases if case.verdict == "passed"} == {
        "bitproof",
        peer,
    }
    findings = [f for f in stock_findings() if f.backend == peer and f.holds_here("cpu")]
    for case in run.report.cases:
        assert {f.id for f in findings if f.expects(case.id)} <= set(case.findings), case.id


@pytest.mark.slow
def test_one_rank_still_catches_a_fault(tmp_path):
    backend = "bitproof.faults.gathering:GathersStaleWeights"
    arguments = "--ranks", 1, "--backend", backend, "--recipe", "mxfp8", "--case", "fsdp/*"
    run = run_suite(tmp_path, *arguments, suite="all-gather")
    assert run.code == 1
    assert "step 1: y" in run.output
