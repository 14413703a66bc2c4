"""The `bitproof` command. Each subcommand has a module here, which is imported only to run it.

So `--help` loads no torch, and neither does the process that supervises a suite.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

import bitproof
from bitproof.errors import BitproofError, from_os
from bitproof.harness.options import add_stack_arguments
from bitproof.harness.suites import SUITES
from bitproof.printable import clean


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bitproof",
        description=bitproof.__doc__,
        epilog="Exit codes: 0 passed, 1 a check failed, 2 wrong use or bad input, "
        "3 something required could not run.",
    )
    parser.add_argument("--version", action="version", version=f"bitproof {bitproof.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    check = commands.add_parser("check", help="run a suite and write its reports", add_help=False)
    check.add_argument("suite", metavar="SUITE", help=", ".join(SUITES))
    check.add_argument("arguments", nargs=argparse.REMAINDER)

    commands.add_parser(
        "train", help="fine-tune a model from an axolotl-style config", add_help=False
    )

    commands.add_parser("audit", help="judge the first steps of a training command", add_help=False)

    doctor = commands.add_parser("doctor", help="show versions, and what each backend offers")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    add_stack_arguments(doctor)

    verify = commands.add_parser("verify", help="compare the oracle and backends with golden files")
    verify.add_argument("folder", metavar="DIR", type=Path, help="vectors, or tensor dumps")
    add_stack_arguments(verify)

    report = commands.add_parser("report", help="write an HTML page and a Markdown summary")
    report.add_argument("folder", metavar="DIR", type=Path, help="results, or one session's folder")

    diff = commands.add_parser("diff", help="show what changed between two runs")
    diff.add_argument("old", metavar="OLD", type=Path, help="a results folder or a report.json")
    diff.add_argument("new", metavar="NEW", type=Path)
    diff.add_argument(
        "--ignore-bits",
        action="store_true",
        help="let outputs change while they pass, as between two kinds of device",
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv in (["check", "-h"], ["check", "--help"]):
        argv = ["check", next(iter(SUITES)), "--help"]
    try:
        if argv[:1] in (["train"], ["audit"]):  # argparse would take their flags for its own
            args = argparse.Namespace(command=argv[0], arguments=argv[1:])
        else:
            args = _parser().parse_args(argv)
        return import_module(f"{__name__}.{args.command}").run(args)
    except BitproofError as error:
        print(f"bitproof: {clean(str(error))}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        refusal = from_os(error)
        print(f"bitproof: {clean(str(refusal))}", file=sys.stderr)
        return refusal.exit_code
    except KeyboardInterrupt:
        return 130
