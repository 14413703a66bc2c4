"""A case times bitproof and its peers. It fails only on wrong bits, and never on a time."""

import pytest

from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    ours = [(s, recipe) for s, recipe in plan.offered if s.name == "bitproof"]
    if "recipe" in metafunc.fixturenames:
        rows = [param(s, r, backend=s.name, recipe=r.name) for s, r in ours]
        metafunc.parametrize(["backend", "recipe"], rows)
    else:
        metafunc.parametrize(
            "backend", [param(s, backend=s.name, recipe=None) for s, _ in ours[:1]]
        )


@pytest.fixture
def peers(request):
    """Each other backend that offers a recipe, with its own definition of it."""
    offered = request.config.stash[PLAN].offered
    return lambda name: [(s, r) for s, r in offered if s.name != "bitproof" and r.name == name]
