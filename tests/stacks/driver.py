"""Audits the named runs of one script in turn, at the full level: python SCRIPT RESULTS NAME...

A run returns its weights. Unless its name begins with "fault", it also runs with no audit, and each
rank leaves a file that says whether it got the same bits.
"""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

import bitproof
from bitproof.errors import CannotRun, Failed

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def values(run):
    gc.collect()
    tensors = (getattr(weight, "ds_tensor", weight).detach() for weight in run())
    parts = (getattr(tensor, "to_local", tensor.detach)() for tensor in tensors)
    return [part.dequantize() if hasattr(part, "_fp8_dtype") else part.clone() for part in parts]


def main(runs):
    results, *names = sys.argv[1:]
    if WORLD > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")
    for name in names:
        want = None if name.startswith("fault") else values(runs[name])
        gc.collect()  # the audit would wait for the optimizer of that run
        with suppress(Failed, CannotRun), bitproof.audited(Path(results, name), level="full"):
            got = values(runs[name])
        if want:
            same = len(got) == len(want) and all(map(torch.equal, got, want))
            Path(results, name, f"same-bits-{RANK}").write_text(str(same))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
