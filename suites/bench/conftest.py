"""A case times bitproof and its peers. It fails only on wrong bits, and never on a time."""

import pytest

from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    ours = [(backend, recipe) for backend, recipe in plan.offered if backend.name == "bitproof"]
    if "recipe" in metafunc.fixturenames:
        rows = [param(b, recipe, backend=b.name, recipe=recipe.name) for b, recipe in ours]
        metafunc.parametrize(["backend", "recipe"], rows)
    else:
        rows = [param(backend, backend=backend.name, recipe=None) for backend, _ in ours[:1]]
        metafunc.parametrize("backend", rows)


@pytest.fixture
def peers(request):
    """Given a recipe's name, each other backend that offers it, with its own definition of it."""
    offered = request.config.stash[PLAN].offered
    return lambda name: [(b, r) for b, r in offered if b.name != "bitproof" and r.name == name]
