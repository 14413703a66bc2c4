"""The cluster examples give commands that bitproof takes, and nodes wait for the leader's name."""

import os
import socket
import subprocess

import pytest
import yaml
from helpers import ROOT

from bitproof import cluster
from bitproof.errors import CannotRun
from bitproof.harness.options import parse

EXAMPLES = ROOT / "examples/clusters"


def cluster_of(words):
    assert words[:2] == ["bitproof", "check"]
    options, for_pytest = parse(words[2], words[3:])
    assert not for_pytest
    return options.cluster


def with_commands(folder, **scripts):
    """An environment whose PATH starts with these shell scripts."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_the_slurm_script_makes_its_folder_and_names_the_first_node(tmp_path):
    env = with_commands(tmp_path, scontrol="echo n7; echo n8", srun='printf "%s\\n" "$@"')
    env |= {"SLURM_JOB_NODELIST": "n[7-8]", "SLURM_NNODES": "2", "SLURM_JOB_ID": "41"}
    script = ["bash", EXAMPLES / "slurm.sbatch"]
    words = subprocess.check_output(script, env=env, cwd=tmp_path, text=True).splitlines()
    assert f"--container-mounts={tmp_path}/results:/results" in words
    assert (tmp_path / "results").is_dir()
    given = cluster_of(words[words.index("bitproof") :])
    assert (given.nnodes, given.endpoint, given.one_per_gpu) == (2, "n7:29400", True)


def test_the_kubernetes_job_agrees_with_its_service_and_its_command():
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    words = [w.replace("$(JOB_COMPLETION_INDEX)", "3") for w in pod["containers"][0]["command"]]
    given = cluster_of(words)
    assert given.nnodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert given.host == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]


@pytest.fixture
def late_name(monkeypatch):
    """Any name resolves to loopback, from the third try on."""
    tries = []

    def resolve(host, port, **options):
        tries.append(host)
        if len(tries) < 3:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(cluster.time, "sleep", lambda _: None)


@pytest.mark.parametrize("node_rank", [0, None])
def test_the_leader_waits_for_its_own_name(late_name, node_rank, capsys):
    with cluster.Cluster(nnodes=2, node_rank=node_rank, host="localhost").claim() as listener:
        assert listener.getsockname()[1] > 0
    assert capsys.readouterr().err.count("trying again") == 1


def test_a_name_that_never_comes_is_refused(late_name, monkeypatch):
    monkeypatch.setattr(cluster, "_NAME_SECONDS", 0)
    with pytest.raises(CannotRun, match="cannot listen on localhost:0: Name or service not known"):
        cluster.Cluster(nnodes=2, node_rank=0, host="localhost").claim()


@pytest.mark.parametrize(("machine", "platform"), [("x86_64", ""), ("aarch64", "linux/amd64")])
def test_another_architecture_is_told_that_images_are_emulated(machine, platform, tmp_path):
    env = with_commands(tmp_path, docker=f"echo {machine}") | {"DOCKER_DEFAULT_PLATFORM": ""}
    script = "source scripts/lib.sh; need_engine; need_engine; printenv DOCKER_DEFAULT_PLATFORM"
    done = subprocess.run(["bash", "-c", script], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == platform
    assert done.stderr.count("x86-64 only") == bool(platform)
