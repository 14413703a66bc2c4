"""`with bitproof.audited():`, the audit of a part of a script or a notebook."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch.optim import Optimizer

from bitproof.audit import startup
from bitproof.audit.attachment import Attachment
from bitproof.audit.models import instances
from bitproof.audit.results import Results
from bitproof.audit.settings import DEFAULT_STEPS, Settings
from bitproof.errors import BadInput, CannotRun, Failed, brief
from bitproof.files import expand_user

_open = False


@contextmanager
def audited(
    results: str | os.PathLike[str] | None = None,
    *,
    steps: int | tuple[int, int] = DEFAULT_STEPS,
    every: int | None = None,
    allow: str | Sequence[str] = (),
) -> Iterator[None]:
    """Judge the training in this block, and write the reports to `results`/audit when it ends.

    `steps` is how many optimizer steps to judge, or the first and the last. With `every`, as many
    are judged again after each so many. `allow` has globs of the cases that may fail. Every rank
    must enter the block. Unless the audit passed, leaving it raises on rank 0. Under
    `bitproof audit` this does nothing.
    """
    global _open
    if startup.is_armed():
        yield
        return
    if _open:
        raise BadInput("an audit is already running in this process")
    first, last = (1, steps) if isinstance(steps, int) else steps
    folder = expand_user(os.fspath(results or os.environ.get("BITPROOF_RESULTS") or "results"))
    with tempfile.TemporaryDirectory(prefix="bitproof-") as scratch:
        settings = Settings(scratch, first, last, every)
        reports = Results(folder, [])
        attachment = Attachment(settings)
        session = attachment.start()
        for optimizer in instances(Optimizer):
            if "param_groups" in vars(optimizer):  # a wrapper only forwards to the real one
                session.meet(optimizer, fresh=False)
        _open = True
        trouble = ""
        try:
            yield
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                trouble = f"the run raised {brief(error)}"
            raise
        finally:
            _open = False
            session.finish()
            attachment.detach()
            own = session.record()
            # After an error, the other ranks may never get here.
            records = [own] if trouble else session.exchange.gather("record", own)
            if records is None:
                records, trouble = [own], "the other ranks did not finish their audit"
            globs = [allow] if isinstance(allow, str) else allow
            report = reports.finish(records, trouble, globs) if records else None
    if report and report.exit_code:
        first_failure = next((case.message for case in report.cases if case.failed), report.cause)
        kind = Failed if report.exit_code == 1 else CannotRun
        raise kind(f"{first_failure}\nThe reports are in {Path(reports.folder)}")
