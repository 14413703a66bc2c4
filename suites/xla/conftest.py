"""Gives each check its backend and, if it takes `world`, each number of XLA devices."""

import pytest

from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    subjects = [s for s in plan.subjects.values() if hasattr(s.backend, "xla_strategy")]
    if "world" not in metafunc.fixturenames:
        rows = [param(s.backend.xla_strategy, backend=s.name, recipe=None) for s in subjects]
        metafunc.parametrize("strategy", rows)
        return
    worlds = plan.xla_worlds
    if metafunc.definition.get_closest_marker("once") and not plan.options.full:
        worlds = [min(worlds, key=lambda n: abs(n - 2.4))]
    rows = [
        param(s.backend.xla_strategy, n, backend=s.name, recipe=None, devices=n)
        for s in subjects
        for n in worlds
    ]
    metafunc.parametrize(["strategy", "world"], rows)
