"""A planted training fault is credited only to a check that compared something."""

import re

import pytest

from bitproof.faults import all_faults

FAULTS = [fault for fault in all_faults() if fault.suite == "e2e-fp8"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
@pytest.mark.parametrize(
    "cause",
    [
        "low precision did not run: 1 of the 13 layers meant for current multiplied unquantized",
        "rank 0 failed:\nRuntimeError: dgrad of a layer is out of bounds",
        "the saved model has unexpected weights",
    ],
    ids=range(3),
)
def test_a_training_that_exits_with_an_error_is_no_catch(fault, cause):
    assert not re.search(fault.says, f"bitproof train (current) ended with code 1: {cause}")
