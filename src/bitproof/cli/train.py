"""`bitproof train`: fine-tunes a model from an axolotl-style config."""

from argparse import Namespace

from bitproof.train import command


def run(args: Namespace) -> int:
    return command.main(args.arguments)
