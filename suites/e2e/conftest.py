"""Gives each check its backend, recipe and config. Checks share the runs that they have in common.

The quick level trains with `current`, unless `@pytest.mark.under(name)` prefers another recipe.
It runs the model with experts only in the checks with `@pytest.mark.experts`, which share one run.
A check with `@pytest.mark.shallow` has long runs of its own, and so gets a model of one block.
"""

from functools import cache

import pytest
import transformers
from runs import Trainings
from sample_model import MOE_SHAPES, REAL_MODEL, SMALL_SHAPES, make_config

from bitproof.backends import Unsupported
from bitproof.errors import brief
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param

ONE_BLOCK = {"num_hidden_layers": 1}


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    options = plan.options
    under = metafunc.definition.get_closest_marker("under")
    preferred = [(s, r) for s, r in plan.offered if under and r.name in under.args]
    served = [backend for backend, _ in preferred]
    usual = preferred + [(s, r) for s, r in plan.offered if r.name == "current" and s not in served]
    offered = plan.offered if options.full or options.recipe else usual
    with_recipe = "recipe" in metafunc.fixturenames
    if not with_recipe:
        offered = [(backend, None) for backend in plan.backends.values()]
    is_shallow = not options.full and metafunc.definition.get_closest_marker("shallow")
    first = "config" if options.config else "shallow" if is_shallow else "small"
    cases = []
    for backend, recipe in offered:
        name = recipe and recipe.name
        real = options.full and not options.config and name in (None, "current")
        marked = options.full or metafunc.definition.get_closest_marker("experts")
        moe = bool(
            marked and not options.config and not (recipe and backend.why_no_experts(recipe))
        )
        for model in [first, *["moe"] * moe, *["real"] * real]:
            values = (backend, model, recipe) if with_recipe else (backend, model)
            label = "-".join(filter(None, (name, model)))
            cases.append(param(*values, backend=backend.name, recipe=name, label=label))
    metafunc.parametrize(["backend", "model", *["recipe"] * with_recipe], cases)


@pytest.fixture(scope="session")
def trainings_of(options, tmp_path_factory, request):
    """Gives the `Trainings` of a backend and a model."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (ranks,) = request.config.stash[PLAN].worlds

    @cache
    def config_of(model):
        base_model = _real_model() if model == "real" else None
        shapes = MOE_SHAPES if model == "moe" else SMALL_SHAPES
        if model in ("moe", "shallow") and not options.full:
            shapes = shapes | ONE_BLOCK
        folder = tmp_path_factory.mktemp(model)
        return make_config(folder, options.seed, base_model, shapes, quick=not options.full)

    @cache
    def of(backend, model):
        path, scratch = options.config or config_of(model), tmp_path_factory.mktemp("runs")
        return Trainings(path, backend, options, ranks, scratch, audits=model != "shallow")

    if options.forks_trainings and not options.config:
        _compile_meanwhile(of, request.session)
    return of


@pytest.fixture
def trainings(backend, model, trainings_of):
    return trainings_of(backend, model)


def _compile_meanwhile(trainings_of, session):
    """A first compile is slow and leaves cores idle, so it runs beside the earlier checks."""
    for item in session.items:
        if item.originalname == "test_compiled":
            given = item.callspec.params
            trainings = trainings_of(given["backend"], given["model"])
            name = trainings.start_compiled(given["recipe"])
            session.addfinalizer(trainings.processes[name].terminate)
            return


def _real_model():
    try:
        transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    except OSError as error:
        why = f"{REAL_MODEL} needs the network or a mounted HF_HOME: {brief(error)}"
        raise Unsupported(why) from None
    return REAL_MODEL
