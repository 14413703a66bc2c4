"""Runs on ranks: bad ends, two runs on one host, and two nodes."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from helpers import ENV, command, read_reports, run_suite

from bitproof.faults import all_faults

ONE_CASE = ("--case", "below_threshold/*")


@pytest.fixture
def env(tmp_path):
    """Marks every process of a run, and sees that none outlives it."""
    yield ENV | {"RUN_OF_TEST": str(tmp_path)}

    def survivors():
        for environ in Path("/proc").glob("[0-9]*/environ"):
            if os.access(environ, os.R_OK) and f"RUN_OF_TEST={tmp_path}\0".encode() in read(
                environ
            ):
                yield environ.parent.name

    deadline = time.monotonic() + 10
    while left := list(survivors()):
        assert time.monotonic() < deadline, f"still running: {left}"
        time.sleep(0.1)


def read(path):
    try:
        return path.read_bytes()
    except OSError:  # the process has gone
        return b""


def start(results, env, *arguments):
    arguments = command("check", "grad-norm", "--results", results, *arguments)
    return subprocess.Popen(
        arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_after_a_hung_and_a_killed_rank_the_rest_runs(tmp_path, env):
    backends = ("--backend", "planted_ranks:hangs,planted_ranks:is_killed,torch")
    run = run_suite(
        tmp_path, *backends, "--ranks=2", "--timeout=5", *ONE_CASE, suite="grad-norm", env=env
    )
    hung, killed, sound = run.report.cases
    assert [case.verdict for case in run.report.cases] == ["failed", "failed", "passed"]
    assert (run.code, sound.notes["ranks"]) == (1, "2")
    waiting, _, asleep = hung.message.partition("rank 1: hung for over 5 s")
    assert "in all_reduce" in waiting
    assert asleep.splitlines()[1].endswith("in hangs")
    assert killed.message == "rank 1: died with SIGKILL"
    assert "--ranks 2" in killed.repeat


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_a_report_and_no_rank(tmp_path, env, number):
    report = tmp_path / "grad-norm/report.json"
    with start(tmp_path, env, "--backend=planted_ranks:hangs", "--ranks=2", *ONE_CASE) as process:
        while not (report.exists() and json.loads(report.read_text())["running"]):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode != 0
    assert "below_threshold/planted_ranks:hangs" in read_reports(report.parent)[0].cause


@pytest.mark.slow
def test_two_runs_at_once_do_not_collide(tmp_path, env):
    arguments = ("--backend=bitproof", "--ranks=2", "--case=layout/*")
    runs = [start(tmp_path / name, env, *arguments) for name in "ab"]
    assert [(run.communicate()[0], run.returncode)[1] for run in runs] == [0, 0]
    first, second = (read_reports(tmp_path / name / "grad-norm")[0].cases for name in "ab")
    assert [case.digest for case in first] == [case.digest for case in second]


@pytest.mark.long
def test_two_nodes_write_one_report(tmp_path, env):
    """Neither is told which leads. The killed rank is on one of them, and both start anew."""
    cluster = (
        "--nnodes=2",
        "--nproc_per_node=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint",
        free_endpoint(),
    )
    backends = ("--backend", "planted_ranks:is_killed,bitproof")
    nodes = [start(tmp_path / name, env, *cluster, *backends, *ONE_CASE) for name in "ab"]
    outputs = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [1, 1], outputs
    (folder,) = tmp_path.glob("*/grad-norm")
    killed, *rest = read_reports(folder)[0].cases
    assert killed.message == f"rank 1 ({socket.gethostname()}): died with SIGKILL"
    assert [(case.verdict, case.notes["ranks"]) for case in rest] == [("passed", "2")] * 2


@pytest.mark.slow
def test_nodes_with_other_options_are_refused(tmp_path, env):
    host, port = free_endpoint().split(":")
    cluster = ("--nnodes=2", "--master-addr", host, "--master-port", port)
    nodes = [start(tmp_path, env, *cluster, "--node-rank", n, "--seed", n) for n in (0, 1)]
    outputs = [node.communicate()[0] for node in nodes]
    assert [node.returncode for node in nodes] == [2, 2], outputs
    assert "seed is 0 here, but 1 on" in outputs[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 0", "expected counts in 1..4096"),
        ("--nnodes 2", "need --rdzv-endpoint"),
        ("--nnodes 2 --node-rank 2", "no node of rank 2"),
        ("--nnodes 2 --rdzv-endpoint 127.0.0.1:port", "--rdzv-endpoint 127.0.0.1:port"),
        ("--nnodes 2 --rdzv-endpoint 127.0.0.1:1 --ranks 3", "3 ranks do not fit 2 equal nodes"),
        ("--nproc-per-node 2 --ranks 3", "--ranks differs"),
        ("--rdzv-backend etcd", "use c10d or static"),
        ("--backend pathlib:Path", "has no method clip_grad_norm"),
    ],
)
def test_wrong_use_is_named(tmp_path, arguments, message):
    run = run_suite(tmp_path, *arguments.split(), suite="grad-norm")
    assert run.code == 2
    assert message in run.report.cause


def test_a_fault_inherited_from_torch_is_named_as_its(tmp_path):
    """The planted one has the same fault in its own code, and the doubled one a worse fault."""
    own = "bitproof.faults.clipping:" + next(f.name for f in all_faults() if f.id == "F26")
    backends = f"planted_ranks:wraps_torch,planted_ranks:doubles_torch,{own}"
    options = "--backend", backends, "--ranks=2", "--case=dtype*ranks-bf16"
    wraps, doubles, planted = run_suite(tmp_path, *options, suite="grad-norm").report.cases
    assert [case.verdict for case in (wraps, doubles, planted)] == ["known", "failed", "failed"]
    assert wraps.message.startswith("torch-norm-in-gradient-dtype (inherited from torch): ")
