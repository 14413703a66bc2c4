"""Reads known findings from TOML: the stock ones in findings.toml, or a user's file."""

import re
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic_core import ErrorDetails

from bitproof.errors import BadInput, unknown
from bitproof.files import read_text, wrong_version
from bitproof.judge.findings import Finding

MAX_BYTES = 2**20


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    schema_version: object = 1
    finding: list[Finding] = []

    @field_validator("schema_version")
    @classmethod
    def _readable(cls, version: object) -> object:
        if why := wrong_version(version, 1):
            raise ValueError(why)
        return version

    @field_validator("finding")
    @classmethod
    def _distinct(cls, findings: list[Finding]) -> list[Finding]:
        for name, count in Counter(finding.id for finding in findings).items():
            if count > 1:
                raise ValueError(f"the id {name!r} is used twice")
        return findings


def read_findings(path: Path) -> list[Finding]:
    text = read_text(path, MAX_BYTES)
    try:
        return _File.model_validate(tomllib.loads(text)).finding
    except ValidationError as error:
        # A misspelt key also makes a required one go missing, so it is named first.
        why = _explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))
    except RecursionError:
        why = "it is nested too deeply"
    except ValueError as error:
        why = str(error) + _quoted_line(text, str(error))
    raise BadInput(f"cannot read the findings in {path}: {why}")


def _quoted_line(text: str, message: str) -> str:
    """The line at which the parser stopped. Escapes show a no-break space or a curly quote."""
    at = re.search(r"line (\d+)", message)
    return ": " + ascii(text.split("\n")[int(at[1]) - 1])[:200] if at else ""


def _explain(problem: ErrorDetails) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    match problem["type"], problem["loc"]:
        case "extra_forbidden", (key,):
            return str(unknown("key", key, _File.model_fields))
        case "extra_forbidden", (_, int(index), key):
            return f"finding {index + 1}: {unknown('key', key, Finding.model_fields)}"
        case "list_type" | "model_type", ("finding",) | ("finding", _):
            return "each entry must start with [[finding]]"
        case _, (_, int(index), *keys):
            return ": ".join([f"finding {index + 1}", *map(str, keys[:1]), message])
    return message


@cache
def stock_findings() -> list[Finding]:
    return read_findings(Path(__file__).with_name("findings.toml"))
