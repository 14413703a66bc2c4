"""`bitproof audit`: runs a training command unchanged, and judges its first steps."""

import argparse
import os
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from bitproof.audit.conclude import DEFAULT_FLOOR, Policy
from bitproof.audit.launch import command
from bitproof.audit.launch.results import Results
from bitproof.audit.launch.settings import DEFAULT_STEPS, LEVELS, Settings
from bitproof.audit.record import Record, read_records
from bitproof.errors import BadInput, BitproofError
from bitproof.files import expand_user


def _steps(text: str) -> tuple[int, int]:
    first, dash, last = text.strip().rpartition("-")
    if not last.isdecimal() or (dash and not first.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected a count or FIRST-LAST, not {text!r}")
    return int(first or 1), int(last)


def _percent(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a percentage, not {text!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bitproof audit",
        usage="%(prog)s [OPTIONS] [--] COMMAND...",
        description="Run a training command unchanged, and judge its first steps.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--results",
        metavar="DIR",
        default=os.environ.get("BITPROOF_RESULTS") or "results",
        help="reports go to DIR/audit (default: %(default)s)",
    )
    add(
        "--steps",
        type=_steps,
        default=(1, DEFAULT_STEPS),
        metavar="N|FIRST-LAST",
        help=f"the optimizer steps to judge (default: the first {DEFAULT_STEPS})",
    )
    add(
        "--level",
        choices=LEVELS,
        default=LEVELS[0],
        help="full also checks that the gradient is the derivative of the loss, and that no token "
        "sees what it should not. It takes more time and memory (default: %(default)s)",
    )
    add("--every", type=int, metavar="N", help="judge as many steps again every N steps")
    add("--stop", action="store_true", help="end the run once there is a verdict")
    add(
        "--allow",
        action="append",
        default=[],
        metavar="GLOB",
        help="cases whose result the run means, as in 'gradient/*.experts.*', or a warning's id",
    )
    add(
        "--fail-under",
        type=_percent,
        default=DEFAULT_FLOOR,
        metavar="PERCENT",
        help="the least coverage that passes (default: %(default)g)",
    )
    add("--strict", action="store_true", help="fail on any warning")
    add("command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc-per-node 8 train.py")
    return parser


def run(args: Namespace) -> int:
    options = _parser().parse_args(args.arguments)
    words = options.command[options.command[:1] == ["--"] :]
    own = args.arguments[: len(args.arguments) - len(words)]
    results = Results(
        expand_user(options.results), [*own, *command.public_words(words)], options.level
    )
    with tempfile.TemporaryDirectory(prefix="bitproof-", ignore_cleanup_errors=True) as scratch:
        try:
            if not words:
                raise BadInput("give a command, as in: bitproof audit -- python train.py")
            first, last = options.steps
            settings = Settings(scratch, first, last, options.every, options.stop, options.level)
            policy = Policy(options.allow, options.fail_under, options.strict)
            update = partial(results.update, Path(scratch), policy) if options.every else None
            command_error, signalled = command.run(words, settings, update)
        except BitproofError as error:
            results.refuse(error)
            raise
        records = read_records(Path(scratch))
        if unreached := command.unreached(Path(scratch)):
            records.append(Record(pid=os.getpid(), warnings={"no-bitproof": unreached}))
        report = results.finish(records, command_error, policy)
    if signalled:
        raise KeyboardInterrupt
    return report.exit_code
