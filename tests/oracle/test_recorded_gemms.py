"""The oracle has a schedule that gives the bits of each GEMM that scripts/test-gpu recorded.

tests/data has some of an H200. `pytest tests/oracle/test_recorded_gemms.py --gemms DIR` replays the
recordings under DIR instead.
"""

import json
import runpy

import numpy as np
import pytest
import torch.nn.functional as F
from helpers import ROOT

from bitproof import simulate
from bitproof.oracle import BF16
from bitproof.oracle.matching import matching_schedule
from bitproof.oracle.operand import Blocks, Operand


def pytest_generate_tests(metafunc):
    if "recording" not in metafunc.fixturenames:
        return
    folder = metafunc.config.getoption("gemms")
    files = sorted(folder.rglob("*.npz"))
    assert files, f"there are no recordings in {folder}"
    metafunc.parametrize("recording", files, ids=lambda file: str(file.relative_to(folder)))


def read(path):
    """The operands, the result, and the GPU."""
    with np.load(path) as stored:
        about = json.loads(stored["about"].item())
        left, right = (
            Operand(
                stored[name].view(BF16),
                about[name],
                Blocks(stored[f"{name}_blocks"], *about["blocks"]) if "blocks" in about else None,
                stored[f"{name}_scale"],
            )
            for name in ("left", "right")
        )
        return left, right, stored["got"].astype(about["dtype"]), about["gpu"]


def test_a_schedule_of_that_gpu_gives_the_recorded_bits(recording):
    left, right, got, gpu = read(recording)
    found = matching_schedule(left, right, got, gpu)
    assert found, "no schedule matches"
    assert gpu is None or gpu in found[0]
    assert matching_schedule(left, right, np.nextafter(got, got.dtype.type(np.inf)), gpu) is None


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="torch is older than 2.10")
def test_a_recording_of_the_simulation_replays_and_one_wrong_bit_does_not(tmp_path):
    record = runpy.run_path(ROOT / "scripts/gpu/record.py")["main"]
    try:
        record([str(tmp_path), "--simulate=h100", "--device=cpu", "--backend=torch"])
    finally:
        simulate.uninstall()
    found = {file.stem: matching_schedule(*read(file)) for file in tmp_path.iterdir()}
    assert len(found) == 15
    assert all("h100" in name for name, _ in found.values())
    assert found["torch-current-deep"][1].interval == 128
    assert found["torch-current-fast-deep"][1].interval is None
    left, right, got, gpu = read(tmp_path / "torch-current-dgrad.npz")
    got.view(np.uint32)[0, 0] ^= 1 << 10
    assert matching_schedule(left, right, got, gpu) is None
