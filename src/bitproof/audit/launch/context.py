"""`with bitproof.audited():`, the audit of a part of a script or a notebook."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from torch.optim import Optimizer

from bitproof.audit.capture.models import instances
from bitproof.audit.conclude import DEFAULT_FLOOR, Policy
from bitproof.audit.exchange import Exchange
from bitproof.audit.launch import judging, startup
from bitproof.audit.launch.results import Results
from bitproof.audit.launch.session import Session
from bitproof.audit.launch.settings import DEFAULT_STEPS, Settings
from bitproof.audit.merging import as_one
from bitproof.audit.record import Record, read_records
from bitproof.errors import BadInput, BitproofError, CannotRun, Failed
from bitproof.files import expand_user

_open = False


@contextmanager
def audited(
    results: str | os.PathLike[str] | None = None,
    *,
    steps: int | tuple[int, int] = DEFAULT_STEPS,
    every: int | None = None,
    allow: str | Sequence[str] = (),
    fail_under: float = DEFAULT_FLOOR,
    strict: bool = False,
    level: str = "quick",
) -> Iterator[None]:
    """Judge the training in this block, and write the reports to `results`/audit when it ends.

    `steps` is how many optimizer steps to judge, or the first and the last. With `every`, as many
    are judged again after each so many. `allow` has globs of the cases that are meant, and ids of
    warnings. `fail_under` is the least coverage that passes, in percent. With `strict`, warnings
    fail. `level` is "quick" or "full". Every rank must enter the block. Unless the audit passed,
    leaving it raises on rank 0. Under `bitproof audit` this does nothing.
    """
    global _open
    if startup.is_armed():
        yield
        return
    if _open:
        raise BadInput("an audit is already running in this process")
    first, last = (1, steps) if isinstance(steps, int) else steps
    policy = Policy([allow] if isinstance(allow, str) else allow, fail_under, strict)
    folder = expand_user(os.fspath(results or os.environ.get("BITPROOF_RESULTS") or "results"))
    with tempfile.TemporaryDirectory(prefix="bitproof-", ignore_cleanup_errors=True) as scratch:

        def update() -> None:
            if every and session.judging and not session.judging.exchange.rank:
                with suppress(OSError, BitproofError):
                    reports.update(Path(scratch), policy)

        session = Session(Settings(scratch, first, last, every, level=level), saved=update)
        reports = Results(folder, [], level)
        session.attach()
        session.guard.call(_start, session)
        _open = True
        command_error = ""
        try:
            yield
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                command_error = f"the run raised {type(error).__name__}"  # its text may be secret
            raise
        finally:
            _open = False
            exchange = session.judging.exchange if session.judging else Exchange()
            session.finish(patient=not command_error)
            session.attachment.detach()
            records = read_records(Path(scratch))
            # After an error, the other ranks may never get here.
            if exchange.world > 1 and not command_error:
                records = _gather(exchange, records)
            is_last_word = command_error or not exchange.rank
            report = reports.finish(records, command_error, policy) if is_last_word else None
    if report and report.exit_code:
        first_failure = next((case.message for case in report.cases if case.failed), report.cause)
        kind = Failed if report.exit_code == 1 else CannotRun
        raise kind(f"{first_failure}\nThe reports are in {Path(reports.folder)}")


def _start(session: Session) -> None:
    recorder = session.attachment.start()
    for optimizer in instances(Optimizer):
        if "param_groups" in vars(optimizer):  # a wrapper only forwards to the real one
            recorder.register(optimizer, fresh=False)


def _gather(exchange: Exchange, own: list[Record]) -> list[Record]:
    """On the first rank, the records of all. Any other sends on those below it, as one."""
    deadline = time.monotonic() + judging.PATIENCE
    while not (complete := exchange.has("records")) and time.monotonic() < deadline:
        time.sleep(0.01)
    missing = Record(pid=os.getpid(), rank=exchange.rank, error="some ranks sent no record")
    found = [*own, *(chain.from_iterable(exchange.receive("records")) if complete else [missing])]
    exchange.send("records", as_one(found) if exchange.rank else None)
    return found
