"""Gives each check its cases: every backend and recipe, on each of the check's own rows.

`@pytest.mark.rows.with_args(f)` takes f(recipe, world, full), which yields (label, row). The
functions that derive shapes from the world size are in rows.py.
"""

import inspect
from dataclasses import replace

import combinations
import numpy as np
import pytest
from rows import Place, in_turns

from bitproof.backends.protocol import SupportsConvert, SupportsShard
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param
from bitproof.recipes import DelayedScaling, is_stochastic


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    if "reason" in metafunc.fixturenames:
        reasons = plan.unavailable.items()
        metafunc.parametrize("reason", [param(r, backend=b, recipe=n) for (b, n), r in reasons])
        return
    if "settings" in metafunc.fixturenames:
        cases = [case for backend in plan.backends.values() for case in _design(plan, backend)]
        metafunc.parametrize(["backend", "recipe", "settings"], cases)
        return
    (rows,) = metafunc.definition.get_closest_marker("rows").args
    options = plan.options
    found = [
        Place(backend, recipe, world, label, row)
        for backend, recipe in plan.offered
        for world in plan.worlds
        for label, row in rows(recipe, world, options.full)
    ]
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
        for backend, recipe, world, label, row in (
            found if options.full or options.ranks or options.case else in_turns(found)
        )
    ]
    metafunc.parametrize(["backend", "recipe", "row"], cases)


def _design(plan, backend):
    """Delayed scaling is left out: stacks differ in what ends one of its steps."""
    if not (backend.offers(SupportsConvert) and backend.offers(SupportsShard)):
        return []
    recipes = {
        recipe.name: _rounding_to_nearest(recipe)
        for offering, recipe in plan.offered
        if offering is backend
        and not (isinstance(recipe.input, DelayedScaling) or backend.why_no_layer(recipe))
    }
    lacking = [
        (name, "gather") for name, recipe in recipes.items() if backend.why_no_gather(recipe)
    ]
    arguments = inspect.signature(backend.adapter.shard).parameters.values()
    takes_overrides = any(a.name == "overrides" or a.kind is a.VAR_KEYWORD for a in arguments)
    without = () if takes_overrides else combinations.OVERRIDES
    # torchao's layers are sharded by the runtime's code, whose own rows have the other pairs.
    is_peer = backend.name == "torchao" and not (plan.options.full or plan.options.backend)
    around = ("gather",) if is_peer or combinations.needs_few_pairs(plan.options) else ()
    return combinations.cases(
        plan, backend, recipes, lacking, without, around=around, has_recipes=True
    )


def _rounding_to_nearest(recipe):
    dy = recipe.grad_output
    return replace(recipe, grad_output=replace(dy, stochastic=False) if is_stochastic(dy) else dy)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield
