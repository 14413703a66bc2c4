"""One session for each suite. Options follow `--`: nox -s numerics -- --recipe mxfp8"""

import os
from contextlib import chdir, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import nox

from bitproof.cli import main

nox.options.default_venv_backend = "none"  # the image's environment; nothing is installed
nox.options.sessions = ["numerics", "grad-norm", "all-gather", "e2e-fp8"]
IN_CHECKOUT = Path("scripts").is_dir()  # and not in an image


def check(session: nox.Session) -> None:
    with suppress(OSError):  # the suite itself says that it has no temporary folder
        os.environ.setdefault("BITPROOF_KERNELS", kernels().name)
    run(session, "check", session.name)


@cache
def kernels() -> TemporaryDirectory[str]:
    """The suites of one command compile each CPU kernel once. The folder goes when nox ends."""
    return TemporaryDirectory(prefix="bitproof-", dir=os.environ.get("TMPDIR"))


def run(session: nox.Session, *command: str) -> None:
    # In this process, so that the signal of `docker stop` reaches the code that writes reports.
    # nox has moved to this file's folder, where an image holds none of the user's files.
    with chdir(Path.cwd() if IN_CHECKOUT else session.invoked_from):
        code = main([*command, *session.posargs])
    if code == 130:
        raise KeyboardInterrupt
    if code:
        session.error(f"exit code {code}")


@nox.session
def audit(session: nox.Session) -> None:
    """Judges the first steps of your own training: nox -s audit -- python train.py"""
    run(session, "audit")


@nox.session
def checkpoint(session: nox.Session) -> None:
    """Judges an exported model: nox -s checkpoint -- --quantized DIR --original DIR"""
    check(session)


@nox.session
def numerics(session: nox.Session) -> None:
    """Casts, quantizers, GEMMs and layers, against the oracle."""
    check(session)


@nox.session(name="grad-norm")
def grad_norm(session: nox.Session) -> None:
    """Gradient norms and clipping on 1 to 4 ranks, against float64."""
    check(session)


@nox.session(name="all-gather")
def all_gather(session: nox.Session) -> None:
    """Low-precision gathers on 2 to 4 ranks, against BF16 ones, bit for bit."""
    check(session)


@nox.session(name="e2e-fp8")
def e2e_fp8(session: nox.Session) -> None:
    """Trains a small model on 2 ranks, and proves that FP8 ran."""
    check(session)


@nox.session
def xla(session: nox.Session) -> None:
    """FSDP on XLA devices, against unsharded training. Needs the TPU image."""
    check(session)


@nox.session
def bench(session: nox.Session) -> None:
    """Speed, as ratios to torchao, stock torch and a plain copy."""
    check(session)


@nox.session
def faults(session: nox.Session) -> None:
    """The other suites, on backends with a planted fault each: all must be caught."""
    check(session)


if IN_CHECKOUT:

    @nox.session
    @nox.parametrize("target", ["cpu", "cuda", "tpu"], ids=["cpu", "cuda", "tpu"])
    def image(session: nox.Session, target: str) -> None:
        """Builds an image, and runs in it all that needs no accelerator."""
        session.run("scripts/build-image", target)
        session.run("scripts/test-image", target)

    @nox.session
    def slow(session: nox.Session) -> None:
        """The tests that CI has no time for. Needs an engine, docker-registry and the image."""
        others = (f"--ignore=tests/{name}" for name in ("hunt", "exporters", "stacks"))
        session.run("pytest", "-m", "slow and not xla", *others)
        session.notify("torch-xla")

    @nox.session(name="torch-xla")
    def torch_xla(session: nox.Session) -> None:
        """The xla suite and the tests that need torch-xla, in a 7 GB environment of their own."""
        session.run("images/tpu/local", "nox", "-s", "xla", "--", "--ranks", "2")
        files = "judge/test_findings", "quant/test_triton", "faults/test_faults", "train/test_train"
        tests = (f"tests/{name}.py" for name in (*files, "harness/test_accelerators"))
        session.run("images/tpu/local", "pytest", "-m", "xla", *tests)

    @nox.session
    def exports(session: nox.Session) -> None:
        """Judge what llm-compressor, ModelOpt and AutoRound make of trained models."""
        session.run("pytest", "-m", "slow", "tests/exporters", *session.posargs)

    @nox.session
    def stacks(session: nox.Session) -> None:
        """Audits torchtitan, Transformer Engine, Megatron, DeepSpeed, axolotl and others."""
        session.run("pytest", "-m", "long or slow", "tests/stacks", *session.posargs)

    @nox.session
    def guest(session: nox.Session) -> None:
        """Installs bitproof beside the oldest and the newest torch, and checks it there."""
        session.run("scripts/test-guest", *session.posargs)

    @nox.session
    def hunt(session: nox.Session) -> None:
        """Property-based searches for faults in the installed torch, torchao or torch-xla."""
        names = ["torch_xla"] if find_spec("torch_xla") else ["torch", "torchao"]
        files = [f"tests/hunt/test_{name}.py" for name in names]
        session.run("pytest", "-m", "slow", *files, *session.posargs)

    @nox.session(name="false-alarms")
    def false_alarms(session: nox.Session) -> None:
        """The quick suites on other seeds: none may fail."""
        session.run("scripts/false-alarms", *session.posargs)
