"""Gives each check its cases: every backend's clipping functions, on every world size that fits."""

import combinations
import pytest
from clippers import clippers
from layouts import LAYOUTS

from bitproof.backends.protocol import HasXlaStrategy, SupportsXlaClipGradNorm
from bitproof.harness.collection import PLAN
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
            rows += combinations.cases(plan, backend, forms, lacking, without)
        metafunc.parametrize(["backend", "clipper", "settings"], rows)
        return
    marker = metafunc.definition.get_closest_marker("layouts")
    layouts = [LAYOUTS[name] for name in (marker.args if marker else LAYOUTS)]
    sizes = None if plan.options.full else metafunc.definition.get_closest_marker("sizes")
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
        for world in [w for w in plan.worlds if layout.fits(w)][: sizes and sizes.args[0]]
    ]
    metafunc.parametrize(["clip", "layout"], rows)


@pytest.fixture
def device(options):
    return options.device
