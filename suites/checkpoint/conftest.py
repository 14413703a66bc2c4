"""Gives each check a case for each tensor of the kind that its argument names."""

import pytest

from bitproof.harness.collection import PLAN


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    plan = metafunc.config.stash[PLAN]
    export = plan.gate.export
    entries = export.model.entries
    loads = plan.options.load
    kinds = {
        "quantized": {e.stored.key: name for name, e in entries.items() if e.quantized},
        "plain": {e.stored.key: name for name, e in entries.items() if not e.quantized},
        "loaded_name": {e.stored.key: name for name, e in entries.items() if loads},
        "added": {key: key for key in export.model.added},
        "lacking": {entry.stored.key: entry for entry in export.missing},
        "block": {name: name for name in plan.gate.blocks},
        "file": {"config.json": None},
    }
    about = pytest.mark.about("file", None)
    for kind in kinds.keys() & set(metafunc.fixturenames):
        rows = [pytest.param(value, id=key, marks=about) for key, value in kinds[kind].items()]
        metafunc.parametrize(kind, rows)


@pytest.fixture(scope="session")
def gate(pytestconfig):
    return pytestconfig.stash[PLAN].gate


@pytest.fixture(scope="session")
def export(gate):
    return gate.export
