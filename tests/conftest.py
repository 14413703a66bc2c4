from pathlib import Path

import pytest
import torch
from helpers import ROOT, SHARED
from hypothesis import settings

from bitproof.cluster import schedule_for_gloo

schedule_for_gloo()  # for the ranks that tests start
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    recordings = ROOT / "tests/data/recorded-gemms"
    parser.addoption("--gemms", type=Path, default=recordings, help="recordings of test-gpu")


@pytest.fixture(scope="session", autouse=True)
def _shared_kernels(tmp_path_factory):
    """Among the many runs that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITPROOF_KERNELS", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_vectors():
    if not (SHARED / "vectors").is_dir():
        pytest.skip("the outside vectors are absent (../shared/vectors)")
    return SHARED / "vectors"


@pytest.fixture
def results(tmp_path):
    """A folder that any user in a container can write to."""
    folder = tmp_path / "results"
    folder.mkdir()
    folder.chmod(0o777)
    return folder
