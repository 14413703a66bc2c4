"""Gives each check its backend and, if it takes `world`, each number of XLA devices."""

import pytest

from bitproof.backends.protocol import HasXlaStrategy
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    backends = [s for s in plan.backends.values() if s.offers(HasXlaStrategy)]
    if "world" not in metafunc.fixturenames:
        rows = [param(s.adapter.xla_strategy, backend=s.name, recipe=None) for s in backends]
        metafunc.parametrize("strategy", rows)
        return
    worlds = plan.xla_worlds
    if metafunc.definition.get_closest_marker("once") and not plan.options.full:
        worlds = [min(worlds, key=lambda n: abs(n - 2.4))]
    rows = [
        param(s.adapter.xla_strategy, n, backend=s.name, recipe=None, devices=n)
        for s in backends
        for n in worlds
    ]
    metafunc.parametrize(["strategy", "world"], rows)
