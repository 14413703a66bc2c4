"""The CPU time of judging one step of Llama-3-8B on an H100, and how often its capture waits.

A real step of that size would take hours here. So a model with as many layers, and with every side
64 times shorter, gives the events. Their rows are then repeated up to the real length, and each
GEMM's result is computed anew by the model of the tensor cores. All other events have the same size
for any model.
"""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import bitproof
from bitproof import simulate
from bitproof.audit import events
from bitproof.audit.capture import host
from bitproof.audit.checks.reader import Reader
from bitproof.audit.checks.rows import operand_of
from bitproof.audit.launch.judging import Judging
from bitproof.oracle.modes import Mode, schedules_of
from bitproof.oracle.schedules import multiply

SHRINK = 64
TOKENS, MICRO_BATCHES = 8192, 4
SIDES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_000}
BLOCKING = "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"


def longer(rows):
    return rows and replace(rows, values=np.tile(rows.values, SHRINK), depth=rows.depth * SHRINK)


def on_the_gpu(left, right, mode):
    """A simulated GPU leaves 16-bit GEMMs to the CPU, so here they get a real one's mode."""
    mode = Mode("promoted", "h100", reduced_split=True) if left.element == "bf16" else mode
    return longer(left), longer(right), mode


def multiplied(left, right, mode, dtype):
    a, b = operand_of(left), operand_of(right)
    schedules = schedules_of(mode, a, b, dtype)
    return (multiply(a, b, schedules[0]) if schedules else a.exact() @ b.exact().T).astype(dtype)


def at_full_size(event):
    if isinstance(event, events.Gemm):
        (small,) = event.products
        left, right, mode = on_the_gpu(small.left, small.right, event.mode)
        result = multiplied(left, right, mode, small.result.dtype)
        product = replace(small, left=left, right=right, result=result)
        return replace(event, products=(product,), mode=mode)
    if not isinstance(event, events.LayerResult):
        return event
    left, right = (
        replace(side, rows=longer(side.rows), later=longer(side.later))
        for side in (event.left, event.right)
    )
    candidates = tuple(
        events.Candidate(*on_the_gpu(own.left, own.right, own.mode), longer(own.steady))
        for own in event.candidates
    )
    result = (event.result.astype(np.float32) * SHRINK).astype(event.result.dtype)
    steady = longer(event.steady)
    return replace(
        event, left=left, right=right, result=result, candidates=candidates, steady=steady
    )


def blocking_operators(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name() in BLOCKING for event in profile.profiler.kineto_results.events())


@pytest.mark.parametrize("precision", ["bf16", "current"])
def test_judging(check, backend, precision, options, tmp_path, monkeypatch):
    torch.manual_seed(options.seed)
    config = transformers.LlamaConfig(
        **{name: size // SHRINK for name, size in SIDES.items()},
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    if precision != "bf16":
        bitproof.convert(model, precision, skip=["lm_head"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def step():
        for ids in torch.randint(config.vocab_size, (MICRO_BATCHES, 1, TOKENS // SHRINK)):
            (model(ids, labels=ids).loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    seen, waits, emit = [], [], Judging.emit
    monkeypatch.setattr(Judging, "emit", lambda own, e: seen.append(e) or emit(own, e))
    monkeypatch.setattr(host, "wait", lambda: waits.append(1))
    with simulate.installed("h100"):
        alone = blocking_operators(step)
        with bitproof.audited(tmp_path, steps=2):
            step()
            first = len(seen)
            blocking = blocking_operators(step) - alone + len(waits)
    reader = Reader()
    for event in seen[:first]:  # the second step is also compared with this one
        if not isinstance(event, events.Gemm):
            reader.read(at_full_size(event))
    large = list(map(at_full_size, seen[first:]))
    start = time.process_time()
    for event in large:
        reader.read(event)
    cases = reader.record().cases
    check.notes["judging"] = f"{time.process_time() - start:.2f} s of CPU for {len(large)} events"
    check.notes["blocking copies"] = str(blocking)
    judged = {case.id for case in cases if case.verdict == "passed" and "layer/" in case.id}
    check.at_most("layers that were not judged", 32 * 7 + 1 - len(judged), 0)
    check.at_most("cases that failed", sum(case.failed for case in cases), 0)
    check.at_most("blocking copies to the host", blocking, 99)
