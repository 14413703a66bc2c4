"""Writes and reads reports. A reader sees the old file or the new one, and never half of one."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from bitproof.errors import BadInput, BitproofError, CannotRun
from bitproof.files import read_json, wrong_version
from bitproof.report.junit import junit
from bitproof.report.model import Report

MAX_REPORT_BYTES = 2**28
# For each file whose name others use too, what ours has near its start.
_MARKS = {
    "junit.xml": b'<testsuites name="bitproof"',
    "report.html": b"<title>bitproof: ",
    "summary.md": b"# bitproof: ",
}


def write(report: Report, folder: Path) -> None:
    as_json = report.model_dump_json(indent=1).encode() + b"\n"
    replace(folder, {"report.json": as_json, "junit.xml": junit(report)})


def replace(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write all of the files before any takes its place, so a full disk cannot make them differ."""
    partials = {name: folder / f".{name}.{os.urandom(4).hex()}" for name in contents}
    try:
        for name, partial in partials.items():
            partial.write_bytes(contents[name])
        for name, partial in partials.items():
            partial.replace(folder / name)
    except OSError as error:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()
        raise cannot_write(folder, error) from error


def cannot_write(folder: Path, error: OSError) -> BitproofError:
    said = f"cannot write to the results folder {folder}: {error.strerror}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CannotRun(f"{said}. Free some space, or choose another with --results DIR")
    return BadInput(
        f"{said}. Make it writable for uid {os.getuid()} (with Docker: create it first, and add "
        "--user $(id -u); with Apptainer: --bind a folder to it), "
        "or choose another with --results DIR"
    )


def is_ours(file: Path) -> bool:
    """Whether bitproof wrote this junit.xml, report.html or summary.md."""
    try:
        with file.open("rb") as opened:
            return _MARKS[file.name] in opened.read(1024)
    except OSError:
        return False


def read(path: Path) -> dict[str, Report]:
    """The reports by session. `path` is a results folder, one session's folder, or one file."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise BadInput(f"{path} does not exist")
    if not path.is_dir():
        report = _read(path)
        return {report.session: report}
    found = {folder.name: _session(folder) for folder in _sessions_under(path)}
    if _is_session(path):
        report = _session(path)
        found["." if report.session in found else report.session] = report
    if not found:
        raise BadInput(f"no report.json in {path}, or in a folder directly under it")
    return found


def is_single(path: Path) -> bool:
    """Whether the path names one session, and not a folder of them."""
    return not (path.is_dir() and _sessions_under(path))


def _sessions_under(folder: Path) -> list[Path]:
    return [child for child in sorted(folder.glob("*/")) if _is_session(child)]


def _is_session(folder: Path) -> bool:
    """A run makes pytest.log before anything else, so that may be all that a killed one leaves."""
    if os.path.lexists(folder / "report.json") or is_ours(folder / "junit.xml"):
        return True
    return os.path.lexists(folder / "pytest.log") and not os.path.lexists(folder / "junit.xml")


def _session(folder: Path) -> Report:
    if os.path.lexists(folder / "report.json"):
        return _read(folder / "report.json")
    cause = f"a run was started in {folder}, but its report.json is missing"
    return Report(session=folder.absolute().name, started="unknown", cause=cause)


def _read(file: Path) -> Report:
    data = read_json(file, MAX_REPORT_BYTES)
    if isinstance(data, dict) and (why := wrong_version(data.get("schema_version", 1), 1)):
        raise BadInput(f"cannot read {file} as a report: {why}")
    try:
        return Report.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the top level"
        raise BadInput(f"cannot read {file} as a report: {where}: {problem['msg']}") from None
