"""`scripts/publish`, against a real registry on loopback."""

import re
import socket
import subprocess
import time

import docker
import pytest
from containers import finish, locked_down
from helpers import ROOT, read_reports

import bitproof

pytestmark = pytest.mark.image
SHORT = ["nox", "-s", "numerics", "--", "--case", "cast_every_value/*"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    host = "{}:{}".format(*address)
    storage = f"{{filesystem: {{rootdirectory: {folder}}}}}"
    (folder / "config.yml").write_text(
        f"version: 0.1\nhttp: {{addr: {host}}}\nstorage: {storage}\n"
    )
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            ["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 30
        while "listening on" not in (folder / "log").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield f"{host}/team/bitproof"
    finally:
        server.kill()
        server.wait()


def publish(repository, *test):
    words = [ROOT / "scripts/publish", repository, "--", *test]
    return subprocess.run(words, capture_output=True, text=True)


def test_an_image_that_fails_its_test_is_not_pushed(repository):
    done = publish(repository, "false")
    assert (done.returncode, done.stdout) == (1, "")
    assert "nothing was pushed" in done.stderr
    assert not docker.from_env().images.list(repository)


@pytest.mark.slow
def test_push_remove_pull_by_digest_and_run(repository, results):
    done, engine = publish(repository, "bitproof", "--version"), docker.from_env(timeout=600)
    assert done.returncode == 0, done.stderr
    name = done.stdout.strip()
    assert re.fullmatch(rf"{repository}@sha256:[0-9a-f]{{64}}", name)
    for tag in (bitproof.__version__, "latest"):
        engine.images.remove(f"{repository}:{tag}", noprune=True)
    assert not engine.images.list(repository)

    image = engine.images.pull(name)
    assert image.labels["org.opencontainers.image.version"] == bitproof.__version__
    options = locked_down(results) | {"environment": {"BITPROOF_IMAGE": name}}
    container = engine.containers.run(name, SHORT, detach=True, **options)
    code, output = finish(container)
    container.remove()
    assert code == 0, output
    report, junit = read_reports(results / "numerics")
    assert junit.tests == 12
    assert report.stack["image"] == name
