"""The runtime under what a process may do around it: a fork, and flushing of subnormals."""

import multiprocessing
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import bitproof
from bitproof.parallel.norms import local_norm
from bitproof.quant import gemm
from bitproof.quant.cpu import machine
from bitproof.recipes import RECIPES, FloatScaling


def exit_code_in_fork(function):
    """None if the child hangs."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    child.join()
    return code


@contextmanager
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_a_child_compiles_although_a_thread_was_compiling_at_the_fork(monkeypatch):
    x = torch.randn(8, 96)
    bitproof.quantize(x, "current")
    compiling = threading.Event()
    load = machine.load

    def slow_load(*arguments):
        if not compiling.is_set():
            compiling.set()
            time.sleep(0.2)
        return load(*arguments)

    monkeypatch.setattr(machine, "load", slow_load)
    with ThreadPoolExecutor(1) as pool:  # no other test compiles a kernel for these tiles
        pool.submit(bitproof.quantize, x, FloatScaling(tile=(7, 96)))
        assert compiling.wait(30)
        assert exit_code_in_fork(lambda: bitproof.quantize(x, FloatScaling(tile=(9, 96)))) == 0


def test_a_child_uses_threads_although_its_parent_did():
    x = torch.randn(1024, 1024)
    with two_threads():
        want = bitproof.quantize(x, "mxfp8").codes

        def same_again():
            assert torch.equal(bitproof.quantize(x, "mxfp8").codes, want)

        assert exit_code_in_fork(same_again) == 0
        same_again()


FORK_DURING_IMPORT = """
import os, signal, sys, threading, time, torch
from bitproof import quantize

threading.Thread(target=quantize, args=(torch.ones(4, 32), "mxfp8")).start()
while sys.argv[1] not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(60)
    quantize(torch.ones(4, 32), "mxfp8")
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["torch._dynamo", "llvmlite"])
def test_a_child_works_although_the_first_call_was_importing_at_the_fork(module):
    subprocess.run([sys.executable, "-c", FORK_DURING_IMPORT, module], check=True, timeout=120)


@contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("recipe", RECIPES)
def test_flushing_is_named_wherever_it_can_change_a_bit(recipe):
    x = torch.randn(16, 32) * 1e-36
    q = bitproof.quantize(x, recipe)
    for use in (
        lambda: bitproof.quantize(x, recipe),
        q.dequantize,
        lambda: gemm(q, q),
        lambda: local_norm([x], 2),
    ):
        with flushing(), pytest.warns(RuntimeWarning, match=r"torch\.set_flush_denormal"):
            use()
        with warnings.catch_warnings(action="error"):
            use()


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e2m1"])
def test_flushing_changes_no_cast(fmt):
    x = torch.randn(16, 32) * 1e-38
    want = bitproof.cast(x, fmt)
    with flushing():
        assert torch.equal(bitproof.cast(x, fmt), want)


def test_worker_threads_that_go_on_flushing_are_named():
    """A worker inherits the mode when it starts. Each Python thread has workers of its own."""
    x = torch.randn(1024, 1024)

    def quantize_afterwards():
        with two_threads():
            with flushing():
                x.abs()
            bitproof.quantize(x, "mxfp8")

    with ThreadPoolExecutor(1) as pool, pytest.warns(RuntimeWarning, match="worker threads flush"):
        pool.submit(quantize_afterwards).result()
