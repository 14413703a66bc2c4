"""Records GEMMs of a GPU: a corner of each result, with the rows of the operands that made it.

tests/oracle/test_recorded_gemms.py replays them against the oracle's tensor cores.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.cli.stack import open_stack
from bitproof.devices import compute_capability
from bitproof.harness.options import add_stack_arguments
from bitproof.judge.arrays import DTYPES, to_numpy, to_torch
from bitproof.oracle import BF16
from bitproof.oracle.operand import Operand
from bitproof.oracle.tensor_cores import gpu_family
from bitproof.recipes import RECIPES
from bitproof.report.stack import describe_device, describe_stack

CORNER = slice(16)
# The backends that return cuBLAS's result as it is. The others build on torch's.
DIRECT = ("torch", "transformer_engine")
# For each name: the left operand's index in the recipe, the rows of both, K, and the data.
GEMMS = {
    "fprop": (0, 2048, 1024, lambda rng, shape: rng.standard_normal(shape)),
    "dgrad": (2, 128, 1024, lambda rng, shape: rng.standard_t(3, shape)),  # mixes two formats
    "deep": (0, 32, 4096, lambda rng, shape: rng.random(shape)),  # invites split-K
}
SIMULATED_ROWS = 32  # at most. A real GPU picks its kernel by the shape, and the model does not


def inputs(most_rows):
    for name, (index, rows, depth, draw) in GEMMS.items():
        shape = 2, min(rows, most_rows), depth
        yield name, index, draw(np.random.default_rng(0), shape).astype(np.float32)


def scaled_gemms(backend, most_rows):
    for recipe in RECIPES.values():
        if backend.arithmetic(recipe) == "emulated" or backend.why_no_gemm(recipe):
            continue
        specs = backend.recipe(recipe).specs
        for name, index, (x, w) in inputs(most_rows):
            left, right = oracle.quantize(x, specs[index]), oracle.quantize(w, specs[1])
            for fast in (False, True) if specs[0].tile[1] is None else (False,):
                try:
                    got = backend.gemm(left, right, DTYPES["fp32"], fast=fast)
                except Unsupported:  # some kernels give only 16 bits
                    got = backend.gemm(left, right, BF16, fast=fast)
                label = f"{backend.name}-{recipe.name}{'-fast' * fast}-{name}"
                yield label, Operand.of(left), Operand.of(right), got, fast


def bf16_gemms(device, most_rows):
    for name, _, operands in inputs(most_rows):
        x, w = operands.astype(BF16)
        got = torch.mm(to_torch(x, device), to_torch(w, device).t(), out_dtype=torch.float32)
        yield f"torch-bf16-{name}", Operand(x, "bf16"), Operand(w, "bf16"), to_numpy(got), False


def save(path, left, right, got, about):
    """Every element is exact in bf16, and is stored as those bits."""
    arrays = {"got": got[CORNER, CORNER].astype(np.float32)}
    about = about | {"dtype": got.dtype.name}
    for name, whole in (("left", left), ("right", right)):
        side = whole.take(CORNER)
        arrays |= {name: side.values.astype(BF16).view(np.uint16), f"{name}_scale": side.scale}
        about[name] = side.element
        if side.blocks:
            arrays[f"{name}_blocks"] = side.blocks.factors
            about["blocks"] = side.blocks.width, side.blocks.kind
    np.savez_compressed(path, about=json.dumps(about), **arrays)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    add_stack_arguments(parser)
    args = parser.parse_args(arguments)
    backends, _ = open_stack(args, skip_broken=True)
    device = torch.device(args.device)
    most_rows = SIMULATED_ROWS if args.simulate else 2**31
    sources = [scaled_gemms(each, most_rows) for each in backends if each.name in DIRECT]
    if device.type == "cuda":  # the simulation has no model behind torch.mm
        sources.append(bf16_gemms(device, most_rows))
    about = {
        "stack": describe_stack() | {"device": describe_device(args.device)},
        "gpu": gpu_family(compute_capability(device)),
        "simulated": bool(args.simulate),
    }
    args.folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        for label, left, right, got, fast in source:
            shape = left.rows, right.rows, left.depth
            save(
                args.folder / f"{label}.npz",
                left,
                right,
                got,
                about | {"fast": fast, "shape": shape},
            )
            print(label, flush=True)


if __name__ == "__main__":
    main()
