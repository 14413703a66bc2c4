"""Gives each check its cases: every backend and recipe, on each of the check's own rows.

`@pytest.mark.rows.with_args(f)` takes f(recipe, world, full), which yields (label, row). The
functions that derive shapes from the world size are in rows.py.
"""

from dataclasses import replace

import numpy as np
import pytest

from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param
from bitproof.recipes import is_stochastic


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    if "reason" in metafunc.fixturenames:
        reasons = plan.unavailable.items()
        metafunc.parametrize("reason", [param(r, backend=b, recipe=n) for (b, n), r in reasons])
        return
    (rows,) = metafunc.definition.get_closest_marker("rows").args
    cases = [
        param(
            backend,
            _rounding_to_nearest(recipe),
            row,
            backend=backend.name,
            recipe=recipe.name,
            label=f"{recipe.name}-{label}",
            ranks=world,
        )
        for backend, recipe in plan.offered
        for world in plan.worlds
        for label, row in rows(recipe, world, plan.options.full)
    ]
    metafunc.parametrize(["backend", "recipe", "row"], cases)


def _rounding_to_nearest(recipe):
    dy = recipe.grad_output
    return replace(recipe, grad_output=replace(dy, stochastic=False) if is_stochastic(dy) else dy)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield
