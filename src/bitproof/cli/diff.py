"""`bitproof diff`: shows what changed between two runs."""

from argparse import Namespace

from bitproof.report.diff import diff


def run(args: Namespace) -> int:
    return diff(args.old, args.new, args.ignore_bits)
