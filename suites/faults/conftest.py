"""Gives each check its cases: every planted fault, and every suite that has some."""

import shutil

import pytest
from runs import Runs

from bitproof.faults import all_faults
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    if "fault" in metafunc.fixturenames:
        name, rows = "fault", {f"{f.suite}-{f.label}": f for f in all_faults()}
    else:
        name, rows = "suite", {f.suite: f.suite for f in all_faults()}
    cases = [param(row, backend="bitproof", recipe=None, label=key) for key, row in rows.items()]
    metafunc.parametrize(name, cases)


def pytest_collection_modifyitems(config):
    options = config.stash[PLAN].options
    if options.recipe or options.ranks or set(options.backend) - {"bitproof"}:
        raise pytest.UsageError(
            "each fault has its own backend, recipe and ranks. Choose faults with -k, as in -k F01"
        )


@pytest.fixture(scope="session")
def runs(request, options):
    """Of the faults that the selected cases ask about, and no others."""
    asked = [value for item in request.session.items for value in item.callspec.params.values()]
    shutil.rmtree(options.folder / "runs", ignore_errors=True)
    return Runs(
        [fault for fault in all_faults() if fault in asked or fault.suite in asked], options
    )
