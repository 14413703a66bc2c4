"""Times bitproof and its peers in turns, and notes each peer's time divided by bitproof's."""

import ctypes
import re
import statistics
import time
from contextlib import suppress
from pathlib import Path

import torch

from bitproof.backends import Unsupported
from bitproof.report.overview import AGAINST

OURS = "bitproof"


def race(check, device, contenders, rounds=15):
    """Gives the median seconds of each of `contenders`. One that is unsupported is left out."""
    facts = {}
    for name, work in contenders.items():
        with suppress(Unsupported):
            first = seconds(work, device)
            facts[name] = f"first call {first:.2f} s, peak {peak(work, device) / 2**20:.0f} MiB"
    times = {name: [] for name in facts}
    for _ in range(rounds):
        for name in facts:
            times[name].append(seconds(contenders[name], device))
    record(check, times, facts)
    return {name: statistics.median(own) for name, own in times.items()}


def record(check, times, facts):
    """Note the median time of each contender, and the median and quartiles of each peer's ratio."""
    check.notes["threads"] = str(torch.get_num_threads())
    for name, own in times.items():
        took = f"{statistics.median(own) * 1000:.1f} ms, {facts[name]}"
        if name == OURS:
            check.notes[OURS] = took
            continue
        ratios = [theirs / ours for theirs, ours in zip(own, times[OURS], strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        check.notes[AGAINST + name] = f"{ratio:.2f} ({low:.2f} to {high:.2f}); {took}"


def seconds(work, device):
    _wait(device)
    start = time.perf_counter()
    work()
    _wait(device)
    return time.perf_counter() - start


def _wait(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak(work, device):
    """The most memory that one call adds, its result included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are already counted
    Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark afresh
    before = _high_water()
    work()
    return _high_water() - before


def _high_water():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
