"""Gives each check its cases: every backend's clipping functions, on every world size that fits."""

import combinations
import pytest
from clippers import clippers
from layouts import LAYOUTS

from bitproof.backends.protocol import HasXlaStrategy, SupportsXlaClipGradNorm
from bitproof.harness.collection import PLAN, world_of
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    if "xla_ranks" in metafunc.fixturenames:
        backends = [
            backend
            for backend in plan.backends.values()
            if backend.offers(HasXlaStrategy) or backend.offers(SupportsXlaClipGradNorm)
        ]
        rows = [
            param(s, n, backend=s.name, recipe=None, devices=n)
            for s in backends
            for n in plan.xla_worlds
        ]
        metafunc.parametrize(["backend", "world"], rows)
        return
    if "settings" in metafunc.fixturenames:
        rows = []
        for backend in plan.backends.values():
            forms = {clip.form: clip for clip in clippers(backend)}
            # The all-gather suite varies the settings that clipping cannot see.
            without = () if plan.options.full else combinations.UNSEEN_BY_CLIPPING
            lacking = [(form, "gather") for form in forms]
            around = ("tp",) if combinations.needs_few_pairs(plan.options) else ()
            rows += combinations.cases(plan, backend, forms, lacking, without, around=around)
        metafunc.parametrize(["backend", "clipper", "settings"], rows)
        return
    marker = metafunc.definition.get_closest_marker("layouts")
    layouts = [LAYOUTS[name] for name in (marker.args if marker else LAYOUTS)]
    rows = [
        param(
            clip,
            layout,
            backend=backend.name,
            recipe=None,
            label=f"{clip.form}-{layout.__name__}",
            ranks=world,
        )
        for backend in plan.backends.values()
        for clip in clippers(backend)
        for layout in layouts
        if clip.form in layout.forms
        for world in filter(layout.fits, plan.worlds)
    ]
    metafunc.parametrize(["clip", "layout"], rows)


@pytest.hookimpl(wrapper=True)  # before the harness counts the cases
def pytest_collection_modifyitems(config, items):
    """Applies `@pytest.mark.sizes`. `--case` can still name any size."""
    plan = config.stash[PLAN]

    def is_kept(item):
        if not (sizes := item.get_closest_marker("sizes")):
            return True
        fitting = sorted(filter(item.callspec.params["layout"].fits, plan.worlds))
        return world_of(item) in fitting[: sizes.args[0]]

    if not (plan.options.full or plan.options.case):
        items[:] = [item for item in items if not world_of(item) or is_kept(item)]
    return (yield)


@pytest.fixture
def device(options):
    return options.device
