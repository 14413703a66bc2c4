"""Makes one case for each planted fault, and one for each suite that has planted faults."""

import pytest
from runs import Runs

from bitproof.faults import all_faults
from bitproof.harness.collection import PLAN
from bitproof.harness.plan import param
from bitproof.report.folder import clear


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    if "fault" in metafunc.fixturenames:
        name = "fault"
        rows = {f"{f.suite}-{f.label}": f for f in all_faults()}
    else:
        name = "suite"
        rows = {f.suite: f.suite for f in all_faults()}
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
    """The suite runs, limited to the faults that the selected cases ask about."""
    asked = [value for item in request.session.items for value in item.callspec.params.values()]
    for earlier in options.folder.glob("runs/*/*/"):
        clear(earlier)
    return Runs(
        [fault for fault in all_faults() if fault in asked or fault.suite in asked], options
    )
