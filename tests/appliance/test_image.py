"""The built image on a real engine: `scripts/build-image`, then `pytest -m image`."""

import io
import json
import os
import tarfile
import time

import pytest
import torch
from audits import assert_passed
from containers import finish, locked_down, run, started
from exporting import by_compressed_tensors, tensors_of
from helpers import ROOT, read_reports
from huggingface_hub import hf_hub_download, snapshot_download

from bitproof.cli import main

pytestmark = pytest.mark.image
NUMERICS = ["nox", "-s", "numerics"]


def test_a_bare_run_explains_itself():
    code, output = run(None)
    assert code == 0
    assert "numerics " in output
    assert ":/results" in output


def test_nox_works_from_the_users_folder_and_reads_paths_from_it(results):
    (results / "own.toml").write_text("schema_version = 1")
    arguments = ["--findings", "own.toml", "--results", "here", "--case", "cast_every_value/*"]
    code, output = run(
        [*NUMERICS, "--", *arguments], working_dir="/results", **locked_down(results)
    )
    assert code == 0, output
    assert read_reports(results / "here/numerics")[0].counts()["passed"]


def test_it_is_not_root_and_holds_nothing_of_the_host():
    code, output = run(["sh", "-c", "id -u; ls -A /inputs /source /etc/pip.conf 2>/dev/null; env"])
    assert output.splitlines()[0] == "1000"
    assert not any(word in output for word in ("PIP_", "ca.pem", ".whl", "pyproject"))
    assert code == 0


def test_numerics_as_typed_and_locked_down_give_the_same_bits(tmp_path, results):
    with started(NUMERICS) as container:
        code, output = finish(container)
        assert code == 0, output
        archive = b"".join(container.get_archive("/results/numerics")[0])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path, filter="data")
    code, output = run([*NUMERICS, "--", "--recipe", "mxfp8"], **locked_down(results))
    assert code == 0, output

    (first, junit), (second, _) = (read_reports(f / "numerics") for f in (tmp_path, results))
    assert junit.tests > 1000
    assert first.stack["image"].startswith("build:")
    assert second.counts()["passed"] > 100
    assert {(c.id, c.digest) for c in first.cases} >= {(c.id, c.digest) for c in second.cases}
    assert main(["diff", str(results / "numerics"), str(tmp_path / "numerics")]) == 0


def test_an_unwritable_results_folder_is_named_before_any_test(results):
    results.chmod(0o555)
    code, output = run(NUMERICS, **locked_down(results))
    assert code == 1
    assert "cannot write to the results folder /results/numerics" in output
    assert "passed" not in output


def test_cuda_without_a_gpu_fails_and_says_why(results):
    code, output = run([*NUMERICS, "--", "--device", "cuda"], **locked_down(results))
    assert code == 1
    assert "built without CUDA" in output
    assert read_reports(results / "numerics")[0].status == "cannot_run"


def stopped(command, results, volume):
    """The report, after a `docker stop` in the middle of a case."""
    report = results / command[2] / "report.json"
    with started(command, **locked_down(results, volume)) as container:
        deadline = time.monotonic() + 120
        while not (report.exists() and json.loads(report.read_text())["running"]):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        container.stop()
        assert finish(container)[0] not in (0, 137)  # 137: it had to be killed
    return read_reports(report.parent)[0]


def test_docker_stop_leaves_a_report(results):
    planted = f"{ROOT / 'tests/planted.py'}:/appliance/planted.py:ro"
    hanging = "--backend", "planted:Hangs", "--case", "cast_every_value/*"
    report = stopped([*NUMERICS, "--", *hanging], results, planted)
    assert "stopped by SIGTERM in cast_every_value/" in report.cause


def test_an_audit_of_a_mounted_script(results):
    options = locked_down(results, f"{ROOT / 'tests/audited'}:/work:ro") | {"working_dir": "/work"}
    command = ["nox", "-s", "audit", "--", "python", "faulty.py", "wrong_scale_in_wgrad"]
    code, output = run(command, **options)
    assert code == 0, output
    assert_passed(read_reports(results / "audit")[0])
    code, output = run([*command, "fault"], **options)
    assert code == 1
    assert "step 1, 2: wgrad is" in read_reports(results / "audit")[0].cases[0].message


def test_real_weights(results):
    """One decoder layer and the final norm; the docs give the command for the whole model."""
    weights = os.path.realpath(hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors"))
    options = locked_down(results, f"{weights}:/model.safetensors:ro") | {"user": str(os.getuid())}
    cases = ["--case", "tensor/*.layers.29.*", "--case", "tensor/*model.norm.weight"]
    code, output = run([*NUMERICS, "--", "--tensors", "/model.safetensors", *cases], **options)
    assert code == 0, output
    assert read_reports(results / "numerics")[0].counts()["passed"] >= 10 * 6


def test_a_real_export_passes_until_a_scale_is_altered(results, tmp_path):
    original = tmp_path / "models/original"
    files = ["config.json", "model.safetensors"]
    snapshot_download("HuggingFaceTB/SmolLM2-135M", local_dir=original, allow_patterns=files)
    export = by_compressed_tensors(original, tmp_path / "models/export", "NVFP4A16")
    options = locked_down(results, f"{original.parent}:/models:ro") | {"user": str(os.getuid())}
    command = "nox -s checkpoint -- --quantized /models/export --original /models/original"
    code, output = run(command, **options)
    assert code == 0, output
    cases = read_reports(results / "checkpoint")[0].cases
    assert sum("weights" in case.covers for case in cases) == 30 * 7
    key = "model.layers.17.mlp.down_proj.weight_scale"
    with tensors_of(export) as tensors:
        tensors[key].view(torch.uint8)[300, 40] -= 1
    code, output = run(command, **options)
    assert code == 1
    (failed,) = (case for case in read_reports(results / "checkpoint")[0].cases if case.failed)
    assert failed.message.startswith(f"{key}: ")


@pytest.mark.parametrize("session", ["grad-norm", "all-gather", "e2e-fp8"])
def test_sessions_pass_offline_with_the_default_shared_memory(session, results):
    """On 2 ranks. `nox -s 'image(cpu)'` runs every world size."""
    options = locked_down(results) | {"tmpfs": {"/tmp": "exec"}}
    code, output = run(["nox", "-s", session, "--", "--ranks", "2"], **options)
    assert code == 0, output
    assert read_reports(results / session)[0].counts()["passed"] >= 15


def test_docker_stop_on_ranks_leaves_a_report(results):
    planted = f"{ROOT / 'tests/planted_ranks.py'}:/appliance/planted_ranks.py:ro"
    command = ["nox", "-s", "grad-norm", "--", "--backend", "planted_ranks:hangs", "--ranks", "2"]
    assert "stopped by SIGTERM in layout/" in stopped(command, results, planted).cause
