"""Audits sound runs that only a GPU can show, and records what each audit costs."""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitproof
from bitproof import simulate
from bitproof.errors import CannotRun, Failed, brief
from bitproof.report import files

STEPS = 3
SIZES = {"cuda": (4096, 8192), "cpu": (64, 64)}  # the width, and the tokens


@dataclass(frozen=True)
class Run:
    wrap: Callable = lambda model: model
    narrow: bool = False  # few outputs and long sums make cuBLAS split K
    fused: bool = False
    captured: bool = False
    replays: bool = False  # a replayed CUDA graph is not judged, so exit code 3 is right too
    needs_gpu: bool = False


def float8(recipe, model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(recipe))


def compiled(mode, **facts):
    return Run(partial(torch.compile, mode=mode), needs_gpu=True, **facts)


RUNS = {
    "bf16": Run(),
    "split-k": Run(narrow=True),
    "fused-adamw": Run(fused=True),
    "recomputed": Run(lambda model: partial(checkpoint, model, use_reentrant=False)),
    "torchao-tensorwise": Run(partial(float8, "tensorwise")),
    "torchao-rowwise": Run(partial(float8, "rowwise")),
    "compiled": compiled("default"),
    "compiled-autotuned": compiled("max-autotune-no-cudagraphs"),
    "compiled-with-graphs": compiled("reduce-overhead", replays=True),
    # It comes last, since a broken capture spoils the process.
    "cuda-graph": Run(captured=True, replays=True, needs_gpu=True),
}


def train(run, device):
    """Returns the seconds of its last step, and the weights."""
    torch.compiler.reset()
    torch.manual_seed(0)
    width, tokens = SIZES[device]
    inner = 16 if run.narrow else 2 * width
    model = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)).to(device)
    call = run.wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=run.fused or None)
    x = torch.randn(tokens, width, device=device)
    graph = torch.cuda.CUDAGraph() if run.captured else None

    def passes():
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            y = call(x)
        (y.float() - x).square().mean().backward()

    for step in range(STEPS):
        torch.get_device_module(device).synchronize()
        began = time.monotonic()
        optimizer.zero_grad(set_to_none=not graph)
        if graph and step == 1:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                passes()
        (graph.replay if graph and step else passes)()
        optimizer.step()
    torch.get_device_module(device).synchronize()
    return time.monotonic() - began, [weight.detach().cpu() for weight in model.parameters()]


def audit(run, device, results):
    """One row of the table, and whether the outcome is right."""
    with torch.cuda.stream(torch.cuda.Stream()) if run.captured else nullcontext():
        plain, want = train(run, device)
        began = time.monotonic()
        with suppress(Failed, CannotRun), bitproof.audited(results, steps=STEPS):
            audited, got = train(run, device)
    (report,) = files.read(results / "audit/report.json").values()
    same = all(map(torch.equal, got, want))
    row = report.exit_code, same, *(f"{s:.3f}" for s in (plain, audited, time.monotonic() - began))
    return row, report.exit_code in (0, 3 * run.replays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=SIZES, required=True)
    parser.add_argument("--simulate")
    args = parser.parse_args()
    if args.simulate:
        simulate.install(args.simulate)
    args.folder.mkdir(parents=True, exist_ok=True)
    wrong = []
    with (args.folder / "times.tsv").open("w", buffering=1) as table:
        write = partial(print, sep="\t", file=table)
        write("run", "exit code", "same bits", "plain step, s", "audited step, s", "whole audit, s")
        for name, run in RUNS.items():
            if run.needs_gpu and args.device != "cuda":
                continue
            try:
                row, is_right = audit(run, args.device, args.folder / name)
            except (ImportError, RuntimeError) as error:
                row, is_right = [brief(error)], False
            write(name, *row)
            wrong += [name] * (not is_right)
    sys.exit(f"these sound runs did not pass: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
