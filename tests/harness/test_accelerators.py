"""What is planned or refused on GPUs and TPUs, whose presence is mocked."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mock_xla
import pytest
import torch
from helpers import command as bitproof_command
from helpers import read_reports
from torch import nn

from bitproof import devices
from bitproof.errors import BadInput, CannotRun
from bitproof.harness import plan, worlds
from bitproof.harness.options import parse
from bitproof.harness.ranks.xla import XlaRanks
from bitproof.parallel import norms
from bitproof.quant.xla import why_inexact
from bitproof.train import command, engine
from bitproof.train.config.schema import Config
from bitproof.train.optimizer import make_optimizer

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def options(line):
    suite, *arguments = line.split()
    return parse(suite, arguments)[0]


@pytest.fixture
def gpus(monkeypatch):
    def install(count, shm=2**30):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(devices.shutil, "disk_usage", lambda _: SimpleNamespace(total=shm))

    return install


@pytest.mark.parametrize(
    ("count", "line", "want", "warned"),
    [
        (1, "e2e-fp8", [1], True),
        (8, "e2e-fp8", [2], False),
        (8, "e2e-fp8 --ranks 2,4", [4], False),
        (8, "e2e-fp8 --nproc-per-node gpu", [8], False),
        (1, "grad-norm", [1], True),
        (8, "grad-norm", [1, 2, 3, 4, 8], False),
        (3, "all-gather", [2, 3], True),
        (4, "all-gather", [2, 3, 4], False),
        (8, "all-gather", [2, 3, 4, 8], False),
        (8, "all-gather --nproc-per-node auto", [8], False),
        (8, "all-gather --nnodes 2 --master-addr 127.0.0.1", [16], False),
    ],
)
def test_world_sizes_follow_the_gpus(gpus, count, line, want, warned):
    gpus(count)
    given = options(f"{line} --device cuda")
    assert worlds.under_torchrun(given) == want
    assert bool(worlds.warnings(given, want)) == warned


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("all-gather --device cuda", CannotRun, "2 ranks need 2 GPUs"),
        ("e2e-fp8 --device cuda --ranks 2", CannotRun, "2 ranks need 2 GPUs"),
        ("grad-norm --device cuda --ranks 2 --nproc-per-node gpu", BadInput, "--ranks differs"),
        ("e2e-fp8 --device cuda:0", BadInput, "CUDA_VISIBLE_DEVICES"),
        ("e2e-fp8 --device xla", BadInput, "does not run on XLA"),
        ("all-gather --device xla", BadInput, "does not run on XLA"),
    ],
)
def test_what_cannot_run_is_refused_before_a_device_is_opened(gpus, line, error, message):
    gpus(1)
    with pytest.raises(error, match=message):
        plan.Plan(options(line))


def test_dockers_default_shared_memory_is_refused_between_gpus(gpus, monkeypatch):
    gpus(2, shm=64 << 20)
    assert worlds.under_torchrun(options("grad-norm --device cuda --ranks 1")) == [1]
    with pytest.raises(CannotRun, match=r"has 64 MiB.* --shm-size 1g"):
        worlds.under_torchrun(options("grad-norm --device cuda"))
    monkeypatch.setenv("NCCL_SHM_DISABLE", "1")
    assert worlds.under_torchrun(options("grad-norm --device cuda")) == [1, 2]


def test_a_gpu_that_serves_one_process_is_named(gpus, monkeypatch):
    def busy(*_, **__):
        raise RuntimeError(BUSY)

    gpus(1)
    monkeypatch.setattr(torch, "ones", busy)
    with pytest.raises(CannotRun, match="EXCLUSIVE_PROCESS"):
        devices.open_device("cuda:0")
    monkeypatch.setattr(plan, "open_device", torch.device)
    refused = SimpleNamespace(returncode=1, stderr=BUSY)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: refused)
    with pytest.raises(CannotRun, match=r"a second process.*EXCLUSIVE_PROCESS"):
        plan.Plan(options("e2e-fp8 --device cuda"))


@pytest.mark.parametrize(("offload", "wire"), [(False, "cuda"), (True, "cpu")])
def test_the_trainers_norm_travels_on_nccl_unless_it_offloads(offload, wire, monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: gpu)
    monkeypatch.setattr(norms.dist, "get_backend", lambda _: engine.mesh_backend(gpu, offload))
    assert norms._wire_device(norms.ProcessGroup(0, 1)).type == wire


def test_deterministic_training_is_strict(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    for name in ("init_process_group", "get_rank", "get_world_size"):
        monkeypatch.setattr(engine.dist, name, lambda *_: 1)
    config = Config(base_model="", learning_rate=1, deterministic=True)
    try:
        engine.Engine(config, torch.device("cpu"), None)
        assert torch.get_deterministic_debug_mode() == 2  # 1 would only warn
    finally:
        torch.use_deterministic_algorithms(False)
    assert "CUBLAS_WORKSPACE_CONFIG" in os.environ


@pytest.mark.parametrize(
    ("tpu", "want"),
    [({}, 4), ({"cores": 2}, 8), ({"bounds": 1}, 1), ({"bounds": 1, "hosts": 4}, 1)],
)
def test_a_tpu_host_runs_the_devices_that_a_launch_starts(tpu, want, monkeypatch, tmp_path, capsys):
    mock_xla.install(monkeypatch, tmp_path, **tpu)
    assert worlds.on_xla(options("xla")) == [want]
    config = Config(base_model="", learning_rate=1)
    assert command._xla_ranks(SimpleNamespace(num_processes=2), config, 2) == want
    assert f"all of its {want} devices, not 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tpu", "message"),
    [({"hosts": 2}, "several hosts"), ({"bounds": 8}, "several hosts"), ({"chips": 0}, "no TPU")],
)
def test_a_slice_of_several_hosts_or_of_none_is_refused(tpu, message, monkeypatch, tmp_path):
    mock_xla.install(monkeypatch, tmp_path, **tpu)
    with pytest.raises(CannotRun, match=message):
        worlds.on_xla(options("xla"))


def test_what_a_container_lacks_for_a_tpu_is_named(monkeypatch, tmp_path):
    mock_xla.install(monkeypatch, tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert not devices.xla_warnings()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23,) * 2)
    assert "--ulimit memlock=-1" in devices.xla_warnings()[0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        with pytest.raises(CannotRun, match="--user 0"):
            devices.find_xla()
    (tmp_path / "accel0").unlink()
    with pytest.raises(CannotRun, match=r"no device file.*--privileged"):
        devices.find_xla()


ASKS_ON_IMPORT = """
import os

def version():
    if not (os.environ.get("TPU_SKIP_MDS_QUERY") and os.environ.get("TPU_ACCELERATOR_TYPE")):
        raise ConnectionError("no network")

version()
"""


def test_on_a_tpu_vm_only_the_tpu_needs_the_metadata_server(monkeypatch, tmp_path):
    package = tmp_path / "torch_xla"
    package.mkdir()
    (package / "__init__.py").write_text(ASKS_ON_IMPORT)
    (package / "_internal.py").write_text("tpu = None")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch_xla", "torch_xla._internal"):  # the first line has the import undone
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(CannotRun, match="metadata server, so give docker run --network host"):
        devices.find_xla()
    os.environ["PJRT_DEVICE"] = "CPU"
    assert devices.count_xla_devices() == 1


def test_a_case_on_xla_has_time_to_start_the_chips():
    assert options("grad-norm").timeout == 30
    assert options("grad-norm --device xla").timeout == options("xla").timeout
    assert options("grad-norm --device xla --timeout 7").timeout == 7


def test_flat_shards_of_matrices_get_weight_decay():
    model = nn.ParameterList(torch.zeros(128) for _ in range(2))
    model[0]._orig_size, model[1]._orig_size = torch.Size([8, 32]), torch.Size([256])
    optimizer = make_optimizer(model, Config(base_model="", learning_rate=1, weight_decay=0.5))
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert [decay[p] for p in model] == [0.5, 0]


def test_the_probe_of_float32_finds_a_device_that_flushes_subnormals():
    cpu = torch.device("cpu")
    assert why_inexact(cpu) is None

    class Flushing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * (result >= 2.0**-126) if func.__name__ == "div" else result

    with Flushing():
        assert " gives 0.0 there" in why_inexact(cpu)


@pytest.mark.xla
def test_numerics_refuses_an_xla_device_with_no_true_float64(monkeypatch):
    from bitproof.quant import xla

    given = options("numerics --device xla --backend bitproof --recipe current")
    assert plan.Plan(given).offered
    monkeypatch.setattr(xla, "_in_float64", lambda func, args, kwargs: func(*args, **kwargs))
    with pytest.raises(CannotRun, match="cannot match the oracle's bits on this device"):
        plan.Plan(given)


@pytest.mark.xla
def test_the_quick_level_says_what_it_leaves_out_on_xla(tmp_path):
    given = "--device=xla", "--backend=bitproof", "--recipe=current", f"--results={tmp_path}"
    subprocess.run(bitproof_command("check", "numerics", *given), check=True)
    report = read_reports(tmp_path / "numerics")[0]
    assert {"quantize", "gemm_exact", "linear"} <= {case.check for case in report.cases if case.ran}
    assert re.search(r"left to --level full: .* 6 of gemm_long", " ".join(report.warnings))


def _process_id(rank):
    return os.getpid()


@pytest.mark.xla
def test_stopped_xla_ranks_have_ended_before_others_start():
    ranks = XlaRanks(timeout=60)
    (rank,) = ranks.run(1, _process_id)
    host = ranks.host
    ranks.close()
    assert not Path(f"/proc/{rank}").exists()
    assert host.exitcode == 1  # it ended by itself, and was not killed after a wait
