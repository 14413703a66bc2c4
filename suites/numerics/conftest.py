"""Gives each check its cases, by the arguments that it takes.

A check takes `backend`, and one of `fmt`, `spec` and `recipe`. It then runs for each format, spec
or recipe that each backend offers, in that backend's own definition. One that takes `kernel` runs
for each recipe in each mode of accumulation that the backend has.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gemm_kernels import kernels_of
from variants import label, nearest, variants

from bitproof.backends.protocol import HasFormats, SupportsGroupedMm
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param
from bitproof.stored.golden.manifest import WrongChecksum
from bitproof.stored.golden.reference import ORACLE


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    takes = metafunc.fixturenames
    only = metafunc.definition.get_closest_marker("only")
    wanted = only.args[0] if only else lambda _: True
    full_only = metafunc.definition.get_closest_marker("full")
    left_out = full_only and not plan.options.full
    if "stored" in takes:
        metafunc.parametrize(["backend", "recipe", "stored"], stored_tensors(plan))
        return
    if "model_gemm" in takes:
        metafunc.parametrize(["backend", "kernel", "model_gemm"], model_gemms(plan))
        return
    for name, cases in CASES.items():
        if name in takes:
            rows = [row for row in cases(plan) if wanted(row.values[1])]
            metafunc.parametrize(["backend", name], [] if left_out else rows)


def formats(plan):
    pairs = [(backend, spec.format) for backend, recipe in plan.offered for spec in recipe.specs]
    for backend in plan.backends.values():
        if backend.offers(HasFormats):  # it may have casts and no recipes
            pairs += [(backend, fmt) for fmt in backend.adapter.formats]
    return [
        param(backend, fmt, backend=backend.name, recipe=None, label=fmt.name)
        for backend, fmt in dict.fromkeys(pairs)
    ]


def specs(plan):
    return [
        param(s, spec, backend=s.name, recipe=recipe.name, label=label(recipe.name, spec))
        for s, recipe in plan.offered
        for spec, refusal in variants(s, recipe).items()
        if not refusal
    ]


def recipes(plan):
    return [param(s, recipe, backend=s.name, recipe=recipe.name) for s, recipe in plan.offered]


def kernels(plan):
    return [
        param(backend, kernel, backend=backend.name, recipe=recipe.name, label=kernel.label)
        for backend, recipe in [*plan.offered, *plan.bare_gemms]
        for kernel in kernels_of(backend, recipe)
    ]


def plain_modes(plan):
    """For a backend with an unquantized grouped GEMM."""
    return [
        param(backend, backend.plain_mode(), backend=backend.name, recipe=None, label="bf16")
        for backend in plan.backends.values()
        if backend.offers(SupportsGroupedMm)
    ]


def model_gemms(plan):
    """Each GEMM of the model runs on the kernel that a layer would use for it."""
    rows = []
    for backend, recipe in [*plan.offered, *plan.bare_gemms]:
        modes = backend.layer_modes(recipe)
        offered = kernels_of(backend, recipe)
        for gemm in plan.model_gemms:
            mode = modes["y" if gemm.name == "fprop" else gemm.name]
            kernel = next((each for each in offered if each.mode == mode), offered[0])
            label = f"{recipe.name}-{gemm.label}"
            about = {"backend": backend.name, "recipe": recipe.name, "label": label}
            rows.append(param(backend, kernel, gemm, **about))
    return rows


def stored_tensors(plan):
    """All cases of one tensor come together, so that its file is read once."""
    rows = []
    for stored in plan.tensors:
        name = stored.label
        if stored.role != "values":
            rows.append(param(None, None, stored, backend="file", recipe=None, label=name))
            continue
        rows += [
            param(b, r, stored, backend=b.name, recipe=r.name, label=f"{r.name}-{name}")
            for b, r in plan.offered
        ]
    return rows


def reasons(plan):
    """Each recipe that a backend lacks, and each variant that it refuses of one that it has."""
    rows = [
        param(None, reason, backend=backend, recipe=recipe)
        for (backend, recipe), reason in (plan.unavailable | plan.no_bare_gemm).items()
    ]
    for backend, recipe in plan.offered:
        refused = {
            label(recipe.name, s): why for s, why in variants(backend, recipe).items() if why
        }
        rows += [
            param(None, why, backend=backend.name, recipe=recipe.name, label=name)
            for name, why in refused.items()
        ]
    return rows


def goldens(plan):
    selected = {None, *(recipe.name for recipe in plan.recipes)}
    return [
        param(s, golden, backend=s.name, recipe=golden.recipe, label=golden.name)
        for s in (ORACLE, *plan.backends.values())
        for golden in plan.golden
        if golden.recipe in selected and (s is ORACLE or not isinstance(golden, WrongChecksum))
    ]


CASES = {
    "fmt": formats,
    "spec": specs,
    "recipe": recipes,
    "kernel": kernels,
    "mode": plain_modes,
    "reason": reasons,
    "golden": goldens,
}


@pytest.fixture(autouse=True)
def _quiet_numpy():
    """The inputs overflow and hold NaN on purpose."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def poisoned_memory():
    """Makes torch.empty hold NaN or 0xFF, so that reading uninitialised memory shows every time."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def exact_recipe(recipe):
    """The recipe with stochastic rounding off. test_stochastic_layer has it on."""
    return replace(recipe, grad_output=nearest(recipe.grad_output))
