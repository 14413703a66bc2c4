"""Runs the user's command, with every Python process under it attached."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bitproof.audit.record import read_records
from bitproof.audit.settings import Settings
from bitproof.audit.startup import VARIABLE
from bitproof.errors import BadInput

_PASSED_ON = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_POLL = 0.1  # seconds
_STRAGGLERS = 120.0  # seconds that --stop waits for the other processes, once one has its verdict


def environment(settings: Settings, base: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a new Python process attaches itself."""
    settings.write()
    path = filter(None, [str(Path(__file__).with_name("site")), base.get("PYTHONPATH")])
    return {VARIABLE: settings.folder, "PYTHONPATH": os.pathsep.join(path)}


def run(command: Sequence[str], settings: Settings) -> tuple[str, int | None]:
    """Returns how the command failed, or "", and the signal that this process got, if any."""
    with _started(command, settings) as (process, received):
        stopped = settings.stop and _stop_at_verdict(process, Path(settings.folder))
        code = process.wait()
    if received:
        return f"the run was stopped by {signal.Signals(received[0]).name}", received[0]
    if stopped or code == 0:
        return "", None
    how = f"exited with code {code}" if code > 0 else f"died with {signal.Signals(-code).name}"
    return f"the command {how}", None


def unreached(folder: Path) -> list[str]:
    """A warning for each interpreter that has torch and no bitproof."""
    found = sorted({file.read_text() for file in folder.glob("*.unreached")})
    return [f"{python} has no bitproof, so its processes were not audited" for python in found]


def _stop_at_verdict(process: "subprocess.Popen[bytes]", folder: Path) -> bool:
    """Whether it ended the command. It uses SIGKILL, so no handler saves a half-trained model."""
    first = None
    while process.poll() is None:
        if waiting := {file.stem for file in folder.glob("*.waiting")}:
            first = first or time.monotonic()
            training = {file.stem for file in folder.glob("*.record")}
            busy = [name for name in training - waiting if _is_running(name)]
            if not busy or time.monotonic() > first + _STRAGGLERS:
                os.killpg(process.pid, signal.SIGKILL)
                for record in read_records(folder):  # torchrun gives each rank a session
                    if any(name.endswith(f"-{record.pid}") for name in [*waiting, *busy]):
                        with suppress(ProcessLookupError):
                            os.kill(record.pid, signal.SIGKILL)
                return True
        time.sleep(_POLL)
    return False


def _is_running(record: str) -> bool:
    try:
        os.kill(int(record.rpartition("-")[2]), 0)
    except OSError:
        return False
    return True


def _start(command: Sequence[str], settings: Settings) -> "subprocess.Popen[bytes]":
    try:
        # With --stop it gets a session of its own, so that all of it can be ended and no more.
        return subprocess.Popen(
            command,
            env={**os.environ, **environment(settings, os.environ)},
            start_new_session=settings.stop,
        )
    except OSError as error:
        hint = ". Start a script with `python`" if command[0].endswith(".py") else ""
        raise BadInput(f"cannot run {shlex.quote(command[0])}: {error.strerror}{hint}") from None


@contextmanager
def _started(
    command: Sequence[str], settings: Settings
) -> Iterator[tuple["subprocess.Popen[bytes]", list[int]]]:
    """The command, and the signals passed on to it. They are caught from before it starts."""
    received: list[int] = []
    process: subprocess.Popen[bytes] | None = None

    def pass_on(number: int) -> None:
        with suppress(ProcessLookupError):
            if process and settings.stop:
                os.killpg(process.pid, number)
            # A terminal sends SIGINT to the command itself.
            elif process and (number != signal.SIGINT or not os.isatty(0)):
                process.send_signal(number)

    def handle(number: int, _: object) -> None:
        received.append(number)
        pass_on(number)

    # One that is ignored, as under nohup, stays ignored here and in the command.
    numbers = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, handle) for number in numbers]
    try:
        process = _start(command, settings)
        for number in list(received):
            pass_on(number)
        yield process, received
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
