"""Drives the image through the docker SDK."""

from contextlib import contextmanager

import docker


@contextmanager
def started(command, **options):
    container = docker.from_env().containers.run("appliance", command, detach=True, **options)
    try:
        yield container
    finally:
        container.remove(force=True)


def finish(container):
    return container.wait(timeout=900)["StatusCode"], container.logs().decode()


def run(command, **options):
    with started(command, **options) as container:
        return finish(container)


def locked_down(results, *volumes):
    return {
        "network_mode": "none",
        "read_only": True,
        "user": "1234",
        "tmpfs": {"/tmp": ""},
        "volumes": [f"{results}:/results", *volumes],
    }
