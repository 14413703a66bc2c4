"""The audit on many ranks, on late ones, and over a long run."""

import gc
import json
import re
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ranked
import torch
import torch.distributed as dist
from audits import SCRIPTS, assert_passed, audit, first_failure, report_of, run_audit
from helpers import ENV, read_reports
from parts import batches, loss_of, mlp, train
from ranks import on_ranks
from simulated_ranks import Cluster

import bitproof
from bitproof.audit import exchange
from bitproof.audit.capture import host
from bitproof.audit.launch.judging import Judging


@pytest.mark.parametrize("world", [1, 2, 8, 9, 48, 100, 4096, 12288])
def test_each_rank_is_read_once_and_none_reads_many(world):
    read = [[own for level in exchange.children(r, world) for own in level] for r in range(world)]
    assert sorted(own for some in read for own in some) == list(range(1, world))
    assert max(map(len, read)) < 50


def outcome(cluster):
    record = cluster.run()[0]
    passed = {case.id for case in record.cases if case.verdict == "passed"}
    return passed, [str(failure) for failure in record.failures], record.tally.gradients


@pytest.mark.parametrize(("world", "repeats"), [(8, 1), (520, 1), (128, 8), (128, 16), (72, 6)])
def test_a_sound_step_passes_on_any_number_of_ranks(world, repeats):
    passed, failures, described = outcome(Cluster(world, repeats=repeats))
    assert passed >= {f"{kind}/w{i}" for kind in ("gradient", "parameters") for i in (0, 1)}
    assert not failures
    assert described["SGD"].startswith(f"{repeats / world:.4g} times the sum of 1 backward pass")


class OneRankIsOff(Cluster):
    def gradient(self, rank, weight):
        return self.means[weight] * (1.1 if (rank, weight) == (301, 1) else 1)


class OneNodeIsLeftOut(Cluster):
    def gradient(self, rank, weight):
        return self.means[weight] - (self.terms[64:128, 1].sum(0) / self.world if weight else 0)


@pytest.mark.parametrize(
    ("cluster", "says"),
    [
        (OneRankIsOff(512), "rank 296, w1: its gradient differs .* of the 8 ranks from this one"),
        (OneNodeIsLeftOut(512), "w1: .* the block of ranks from 64 is missing from it"),
    ],
)
def test_a_fault_among_many_ranks_is_found(cluster, says):
    passed, (failure,), _ = outcome(cluster)
    assert "gradient/w0" in passed
    assert re.search(says, failure)


def _in_a_deep_tree(results):
    with patch.object(exchange, "_BLOCK", 2):
        for name in ("averaged_twice", "last_pass_is_not_synchronized"):
            for fault in (False, True):
                audit(results / f"{name}-{fault}", getattr(ranked, name), fault)


@pytest.mark.long
def test_real_ranks_pass_on_what_they_have_merged(tmp_path):
    on_ranks(4, _in_a_deep_tree, tmp_path)
    reports = {path.parent.name: read_reports(path)[0] for path in tmp_path.glob("*/audit")}
    assert_passed(reports["averaged_twice-False"])
    assert_passed(reports["last_pass_is_not_synchronized-False"])
    assert "4 times too small" in first_failure(reports["averaged_twice-True"])
    assert "differs from" in first_failure(reports["last_pass_is_not_synchronized-True"])


def _with_a_late_rank(results):
    """Rank 1 ends its third step only once rank 0 has gone on, which it shows with a file."""
    model, went_on = mlp(), results / "went-on"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with bitproof.audited(results):
        for step, batch in enumerate(batches(3, dist.get_rank())):
            loss_of(model, batch).backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
            while dist.get_rank() and step == 2 and not went_on.exists():
                time.sleep(0.01)
            with patch.object(Judging, "_wait_for_ranks", side_effect=AssertionError):
                optimizer.step()
            optimizer.zero_grad()
        went_on.touch()


@pytest.mark.long
def test_a_late_rank_stalls_nobody_and_is_judged(tmp_path):
    on_ranks(2, _with_a_late_rank, tmp_path)
    assert_passed(read_reports(tmp_path / "audit")[0])


LONG_RUN = """
import contextlib, json, sys, time, pathlib, torch
from parts import mlp, train

model, report = mlp(), pathlib.Path(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
train(model, optimizer, 4)
for _ in range(600):
    train(model, optimizer, 2, before_step=lambda: model[0].weight.grad.normal_(std=1e-4))
    with contextlib.suppress(FileNotFoundError):  # it is being rewritten
        if json.loads(report.read_text())["status"] == "failed":
            sys.exit()
    time.sleep(0.1)
sys.exit("the report was never rewritten")
"""


def test_with_every_a_failure_is_printed_and_reported_while_the_run_goes_on(tmp_path):
    words = sys.executable, "-c", LONG_RUN, tmp_path / "audit/report.json"
    env = ENV | {"PYTHONPATH": str(SCRIPTS)}
    run = run_audit(tmp_path, "--steps=1", "--every=2", "--", *words, env=env)
    assert (run.code, run.report.cause) == (1, "")
    assert run.output.count("bitproof: FAILED gradient/0.weight: step 5") == 1


def test_with_every_the_report_is_not_green_before_the_end_and_memory_does_not_grow(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())

    def objects_after(steps):
        train(model, optimizer, steps)
        while gc.collect():  # freeing an autograd graph leaves its hooks for the next round
            pass
        return len(gc.get_objects())

    with bitproof.audited(tmp_path, steps=2, every=4):
        counts = [objects_after(steps) for steps in (43, 40)]
        meanwhile = json.loads((tmp_path / "audit/report.json").read_text())
    assert counts[1] - counts[0] < 100
    assert (meanwhile["status"], meanwhile["exit_code"] > 0) == ("incomplete", True)
    assert meanwhile["survey"]["steps"][:2] == [1, 2]


class Graph:
    """As torch's `CUDAGraph`, which a CPU lacks. No hook sees what a replay computes."""

    def capture_begin(self):
        pass

    def replay(self):
        for weight in self.weights:
            weight.grad = torch.randn_like(weight)


@pytest.mark.parametrize("replays", [False, True])
def test_a_step_that_replays_a_cuda_graph_is_not_judged(tmp_path, monkeypatch, replays):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    model, graph, drained = mlp(), Graph(), []
    graph.weights, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(Judging, "drain", lambda _: drained.append(True))

    def script():
        train(model, optimizer, 1)
        graph.capture_begin()
        train(model, optimizer, 2, before_step=lambda: (graph if replays else unseen).replay())

    unseen = SimpleNamespace(replay=lambda: [w.grad.normal_(std=1e-4) for w in graph.weights])
    report = report_of(tmp_path, script)
    assert drained == [True]
    assert report.exit_code == (3 if replays else 1)
    assert ("--training.disable_cuda_graphs" in report.cause) == replays


def test_nothing_is_sampled_while_inductor_warms_a_cuda_graph_up(tmp_path, monkeypatch):
    """Inductor raises if any tensor but its own is left in the graph's memory."""
    from torch._inductor import cudagraph_trees as trees

    monkeypatch.setattr(trees, "_use_cuda_memory_pool_manager", nullcontext)
    model, uploads, inside = mlp(), [], []
    monkeypatch.setattr(host, "upload", lambda array, _: uploads.append(1) or torch.tensor(array))

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with trees._use_cuda_memory_pool_manager():
            before = len(uploads)
            loss_of(model, *batches(1))
            inside.append(len(uploads) - before)
        train(model, optimizer)

    report = report_of(tmp_path, script)
    assert (inside, bool(uploads)) == ([0], True)
    assert (report.exit_code, "reduce-overhead" in report.cause) == (3, True)
