"""`bitproof check`: runs a suite, and writes its reports."""

from argparse import Namespace

from bitproof.errors import unknown
from bitproof.harness.options import parser
from bitproof.harness.suites import SUITES
from bitproof.harness.supervisor import run_suite


def run(args: Namespace) -> int:
    if args.suite not in SUITES:
        raise unknown("suite", args.suite, SUITES)
    if {"-h", "--help"} & set(args.arguments):
        parser().print_help()
        return 0
    return run_suite(args.suite, args.arguments)
