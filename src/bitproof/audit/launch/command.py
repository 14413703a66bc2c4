"""Runs the user's command, with every Python process under it attached."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from bitproof.audit.launch.settings import Settings
from bitproof.audit.launch.signals import ENDING, Relay
from bitproof.audit.launch.startup import VARIABLE
from bitproof.errors import BadInput

_POLL = 0.05  # seconds
_STRAGGLERS = 120.0  # seconds that --stop waits for the other processes, once one has its verdict
_SCRIPTS = (".py", ".sh", ".ipynb")


def environment(settings: Settings, base: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a new Python process attaches itself."""
    settings.write()
    path = filter(None, [str(Path(__file__).with_name("site")), base.get("PYTHONPATH")])
    return {VARIABLE: settings.folder, "PYTHONPATH": os.pathsep.join(path)}


def public_words(command: Sequence[str]) -> list[str]:
    """The program and its script, for reports. Any other word may be a secret."""
    if not command:
        return []
    program = Path(re.split(r"[=\s]", command[0])[0]).name
    runs_modules = re.match("python|torchrun", program)
    for before, word in pairwise(command):
        if word.endswith(_SCRIPTS) and os.path.isfile(word):  # noqa: PTH113
            return [program, Path(word).name]
        is_module = runs_modules and before == "-m" and re.fullmatch(r"[\w.]+", word)
        if is_module and word != "torch.distributed.run":
            return [program, "-m", word]
    return [program]


def run(
    command: Sequence[str], settings: Settings, meanwhile: Callable[[], None] | None = None
) -> tuple[str, bool]:
    """Returns how the command failed, or "", and whether a signal told this process to end."""
    with Relay(command, settings.folder) as relay:
        process = _start(command, settings)
        relay.started(-process.pid if settings.stop else process.pid)
        stopper, stopped = _Stopper(Path(settings.folder)), False
        while (code := process.poll()) is None:
            relay.pass_on()
            stopped = stopped or (settings.stop and stopper.stop_at_verdict(process.pid))
            if meanwhile:
                with suppress(Exception):  # such as a full disk. No error of ours may end the run
                    meanwhile()
            time.sleep(_POLL)
    if ending := [number for number in relay.received if number in ENDING]:
        return f"the run was stopped by {signal.Signals(ending[0]).name}", True
    if stopped or code == 0:
        return "", False
    how = f"exited with code {code}" if code > 0 else f"died with {_signal_name(-code)}"
    return f"the command {how}", False


def unreached(folder: Path) -> list[str]:
    """The interpreters that have torch and no bitproof."""
    return sorted({file.read_text() for file in folder.glob("*.unreached")})


class _Stopper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first: float | None = None  # when a process had its verdict

    def stop_at_verdict(self, group: int) -> bool:
        """Whether it ended the command. With SIGKILL, no handler saves a half-trained model."""
        if not (waiting := self._pids("waiting")):
            return False
        self._first = self._first or time.monotonic()
        busy = [pid for pid in self._pids("open") - waiting if _is_running(pid)]
        if busy and time.monotonic() < self._first + _STRAGGLERS:
            return False
        for pid in (-group, *waiting, *busy):  # torchrun gives each rank a session
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return True

    def _pids(self, kind: str) -> set[int]:
        return {int(file.stem.rpartition("-")[2]) for file in self._folder.glob(f"*.{kind}")}


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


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
        hint = ". Set a variable with `env NAME=VALUE`" if "=" in command[0] else hint
        program = shlex.quote(public_words(command)[0])
        raise BadInput(f"cannot run {program}: {error.strerror}{hint}") from None
