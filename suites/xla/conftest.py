"""Gives each check its backend and, if it takes `world`, each number of XLA devices."""

import pytest

from bitproof.backends.protocol import HasXlaStrategy
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    backends = [b for b in plan.backends.values() if b.offers(HasXlaStrategy)]
    if "world" not in metafunc.fixturenames:
        rows = [param(b.adapter.xla_strategy, backend=b.name, recipe=None) for b in backends]
        metafunc.parametrize("strategy", rows)
        return
    worlds = plan.xla_worlds
    if metafunc.definition.get_closest_marker("once") and not plan.options.full:
        # Two devices are the fewest that shard anything. Take the nearest count, and 3 before 1.
        worlds = [min(worlds, key=lambda n: (abs(n - 2), -n))]
    rows = [
        param(b.adapter.xla_strategy, n, backend=b.name, recipe=None, devices=n)
        for b in backends
        for n in worlds
    ]
    metafunc.parametrize(["strategy", "world"], rows)
