"""Gives each check its backend, recipe and config. Checks share the runs that they have in common.

The quick level trains with `current`, and `@pytest.mark.also(name)` adds a recipe to one check.
It runs the model with experts only in the checks with `@pytest.mark.experts`, which share one run.
"""

import pytest
import transformers
from runs import Trainings, forking
from sample_model import MOE_SHAPES, REAL_MODEL, SMALL_SHAPES, make_config

from bitproof.backends import Unsupported
from bitproof.errors import brief
from bitproof.harness import forks
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param

# Modules that each run needs, imported once before forking. Other models share most of Llama's.
IMPORTS = [
    "bitproof.cli",
    "bitproof.train.command",
    "bitproof.train.launch",
    "bitproof.backends.runtime",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]


def pytest_collection(session):
    if forking(session.config.stash[PLAN].options):
        forks.preload(IMPORTS)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    options = plan.options
    also = metafunc.definition.get_closest_marker("also")
    usual = ["current", *(also.args if also else ())]
    offered = [(s, r) for s, r in plan.offered if options.full or options.recipe or r.name in usual]
    with_recipe = "recipe" in metafunc.fixturenames
    if not with_recipe:
        offered = [(backend, None) for backend in plan.backends.values()]
    cases = []
    for backend, recipe in offered:
        name = recipe and recipe.name
        real = options.full and not options.config and name in (None, "current")
        marked = options.full or metafunc.definition.get_closest_marker("experts")
        moe = bool(
            marked and not options.config and not (recipe and backend.why_no_experts(recipe))
        )
        for model in ["config" if options.config else "small", *["moe"] * moe, *["real"] * real]:
            values = (backend, model, recipe) if with_recipe else (backend, model)
            label = "-".join(filter(None, (name, model)))
            cases.append(param(*values, backend=backend.name, recipe=name, label=label))
    metafunc.parametrize(["backend", "model", *["recipe"] * with_recipe], cases)


@pytest.fixture(scope="session")
def made():
    """The session's configs by model, and its `Trainings` by backend and model."""
    return {}


@pytest.fixture
def trainings(backend, model, options, made, tmp_path_factory, request):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if model not in made:
        folder = tmp_path_factory.mktemp(model)
        base_model = _real_model() if model == "real" else None
        shapes = MOE_SHAPES if model == "moe" else SMALL_SHAPES
        made[model] = options.config or make_config(
            folder, options.seed, base_model, shapes, quick=not options.full
        )
    if (backend.name, model) not in made:
        scratch = tmp_path_factory.mktemp("runs")
        (ranks,) = request.config.stash[PLAN].worlds
        made[backend.name, model] = Trainings(made[model], backend, options, ranks, scratch)
        if model == "small" and forking(options):
            _compile_meanwhile(made[backend.name, model], request.session)
    return made[backend.name, model]


def _compile_meanwhile(trainings, session):
    """A first compile is slow and leaves cores idle, so it runs beside the earlier checks."""
    for item in session.items:
        if item.originalname == "test_compiled":
            given = item.callspec.params
            if given["backend"] is trainings.backend:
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
