"""Saves the smallest input on which a case fails, and a bug report beside it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from zlib import crc32

from bitproof.backends import Unsupported
from bitproof.backends.packages import packages_of
from bitproof.backends.protocol import SupportsSource
from bitproof.errors import brief
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Mismatch, QuantizerInput
from bitproof.judge.issue import in_words, issue_text
from bitproof.judge.quantizer import shrink
from bitproof.judge.results import Case
from bitproof.recipes import without_details
from bitproof.report.causes import key_of
from bitproof.report.folder import ISSUE
from bitproof.report.stack import versions_of
from bitproof.stored.golden.writing import save_vector

MAX_SAVED_VECTORS = 20
_MAX_CAUSES = 80  # the first case of a cause is saved past the usual limit, up to this one


def save_failing_input(
    case: Case,
    mismatch: Mismatch,
    backend: BackendUnderTest | None,
    results: Path,
    claim: Callable[[str], bool],
) -> None:
    """`claim` says whether this runner is the first of the run to ask for a name."""
    if mismatch.failing_input is None:
        return
    is_first = claim(f"cause-{crc32(repr((key_of(case), case.harm)).encode())}")
    numbers = range(1, (_MAX_CAUSES if is_first else MAX_SAVED_VECTORS) + 1)
    if not (number := next((n for n in numbers if claim(f"vector-{n}")), None)):
        return
    issue = None
    if backend and isinstance(mismatch.failing_input, QuantizerInput):
        mismatch = shrink(backend, mismatch)
        issue = _issue(backend, mismatch) if mismatch.at else None
    assert mismatch.failing_input
    case.smallest = in_words(mismatch.failing_input.x)
    name = re.sub(r"[^A-Za-z0-9.-]+", "_", case.id)
    # An earlier run's vector may still be there, if it is an input of this run.
    folders = (Path("failures", f"{n:02}-{name}") for n in count(number, _MAX_CAUSES))
    folder = next(f for f in folders if not os.path.lexists(results / f))
    try:
        save_vector(results / folder, mismatch.failing_input)
        case.vector = str(folder)
        if issue:
            (results / folder / ISSUE).write_text(issue, encoding="utf-8")
            case.issue = str(folder / ISSUE)
    except OSError as problem:
        case.message += f"\nThe failing input could not be saved: {brief(problem)}"


def _issue(backend: BackendUnderTest, mismatch: Mismatch) -> str:
    assert isinstance(mismatch.failing_input, QuantizerInput)
    source = None
    with suppress(Unsupported):
        source = backend.require(SupportsSource).source(
            without_details(mismatch.failing_input.spec)
        )
    packages = dict.fromkeys([*packages_of(backend.name), "torch"])
    return issue_text(mismatch, f"Seen with {versions_of(packages)}, on {backend.device}.", source)
