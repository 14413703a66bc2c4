"""Holds a sharded run to one unsharded computation, and finds the settings that make it fail."""

from collections import defaultdict
from datetime import timedelta
from functools import partial

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from clipping import check_clipped, check_norm, clipped_within, coarsest
from combinations import MEANINGS, case_id, fatal_findings
from sharded_run import MAX_NORM, RATE

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.harness.ranks.meshes import hosts
from bitproof.judge.check import Check, Mismatch, holds
from bitproof.judge.results import Case
from bitproof.oracle import BF16, bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.clipping import total_norm

FROM_SHARD = "The weight was cast from its float32 shard, and not from the 16-bit copy"
OWN_COPIES = "Each layer has a copy of its own"
_PATIENCE = timedelta(seconds=3)  # of a rank that has raised, for the others to do so too
_DISPENSABLE = ("odd", "fp16", "offload", "gather")  # a backend may decline these, and run the rest


def judge_row(check, backend, options, variant, row, run, recipe=None):
    """`run(row)` gives the `Run`. A failure names the fewest settings that still show one."""
    emulated = not recipe or backend.arithmetic(recipe) == "emulated"
    is_float32 = emulated and backend.device.type == "cpu"
    bits = bounds.FLOAT32_BITS if is_float32 else bounds.TENSOR_CORE_BITS
    hosts("verdicts")  # every rank must make the group before any can fail

    def attempt(words, into):
        return _agreed(lambda: _compare(into, run(words), recipe, bits))

    failed, error = attempt(row, check)
    for word in _DISPENSABLE:
        if word in row and isinstance(error, Unsupported):
            check.notes[f"ran without {word}"] = str(error)
            row = tuple(other for other in row if other != word)
            failed, error = attempt(row, check)
    world = dist.get_world_size()
    own_id = case_id(backend, variant, row, world)
    if failed and not any(finding.expects(own_id) for finding in fatal_findings(backend)):
        for word in row:
            fewer = tuple(other for other in row if other != word)
            row = fewer if attempt(fewer, Check(past_explained=True))[0] else row
        case = Case(id=case_id(backend, variant, row, world), backend=backend.name)
        case.recipe = recipe and recipe.name
        settings = "; ".join(MEANINGS[word] for word in row) or "the defaults"
        needs = (
            f"The fewest settings that fail: {settings}.\nTo repeat those: {options.repeat(case)}"
        )
        if error:
            error.args = (f"{error}\n{needs}",)
    if error:
        raise error


def _agreed(work):
    """Whether it failed on any rank, and this rank's error."""
    error = None
    try:
        work()
    except Exception as raised:
        error = raised
    failed = torch.tensor(int(error is not None and not isinstance(error, Unsupported)))
    reduction = dist.all_reduce(failed, group=hosts("verdicts"), async_op=True)
    try:
        reduction.wait(*[_PATIENCE] * (error is not None and not isinstance(error, Mismatch)))
    except RuntimeError:  # the others wait in a collective that this rank will never join
        raise error from None
    return bool(failed), error


def _compare(check, run, recipe, bits):
    names = set(run.names.values())
    if odd := sorted(run.parameters.keys() ^ names):
        with check.explaining(lambda: OWN_COPIES if run.parameters.keys() > names else None):
            raise Mismatch(f"{odd[0]} is no longer tied, or is no longer a parameter")
        run.names = {name: name for name in run.parameters}
    with np.errstate(all="ignore"):
        wanted, terms = zip(*(_expect(run, step, recipe, bits) for step in run.steps), strict=True)
        everyone = [None] * run.world
        dist.all_gather_object(everyone, terms, hosts())  # before any rank can find a mismatch
        for number, step in enumerate(run.steps):
            try:
                for at, (name, got, want) in enumerate(wanted[number]):
                    with check.explaining(partial(_from_shard, run, step, recipe, bits, at)):
                        check.within(name, got, want)
                _compare_gradients(check, run, step, [own[number] for own in everyone])
                _compare_update(check, step)
            except Mismatch as mismatch:
                mismatch.args = (f"step {number}: {mismatch}",)
                raise


def _from_shard(run, step, recipe, bits, at):
    if "gather" not in run.row or run.cast is None:
        return None
    name, got, want = _expect(run, step, recipe, bits, np.float32)[0][at]
    return FROM_SHARD if holds(lambda check: check.within(name, got, want)) else None


def _expect(run, step, recipe, bits, weight_dtype=None):
    """This rank's results beside what they should be, and its terms of each gradient."""
    wanted, terms = [], defaultdict(list)
    for calls, batch, results in zip(step.calls, step.data, step.results, strict=True):
        for layer, (x, dy), got in zip(calls, batch, results, strict=True):
            weight, bias = (run.names[f"{layer}.{kind}"] for kind in ("weight", "bias"))
            w = step.before[weight].astype(weight_dtype or run.dtype)
            b = step.before[bias].astype(run.dtype)
            want = _products(x, w, dy, recipe, bits)
            terms[weight].append(want["wgrad"])
            terms[bias].append(bounds.column_sum(dy).rounded(run.dtype))
            wanted.append((f"y of {layer}", got["y"], want["y"].plus(b).rounded(run.dtype)))
            wanted.append((f"dgrad of {layer}", got["dgrad"], want["dgrad"]))
    return wanted, terms


def _products(x, w, dy, recipe, bits):
    if recipe:
        operands = oracle.Linear(recipe).operands(x, w, dy)
        sides = {name: [q.exact() for q in pair] for name, pair in operands.items()}
    else:
        x, w, dy64 = (a.astype(np.float64) for a in (x, w, dy))
        sides = {"y": (x, w), "dgrad": (dy64, w.T), "wgrad": (dy64.T, x.T)}
    return {
        name: Estimate(
            a @ b.T, bounds.summation_error(a.shape[1], bits) * (abs(a) @ abs(b).T)
        ).rounded(dy.dtype)
        for name, (a, b) in sides.items()
    }


def _compare_gradients(check, run, step, terms_by_rank):
    """Each addition may round: in the layers' dtype within a pass, and else in the reduction's."""
    terms = {name: [t for own in terms_by_rank for t in own[name]] for name in terms_by_rank[0]}
    own, shared = (
        float(ml_dtypes.finfo(dtype).eps) / 2
        for dtype in (run.dtype, BF16 if {"sum16", "bf16"} & set(run.row) else np.float32)
    )
    for name, got in step.grads.items():
        if name in run.frozen or name not in terms:
            why = "is frozen" if name in run.frozen else "was not used"
            stray = got is not None and (name in run.frozen or got.any())
            check.at_most("stray gradients", stray, 0, f"{name} {why}, and has a gradient")
            continue
        if got is None:
            raise Mismatch(f"{name} has no gradient")
        users = {key.rpartition(".")[0] for key, first in run.names.items() if first == name}
        passes = sum(not users.isdisjoint(calls) for calls in step.calls)
        within = len(terms[name]) // run.world - passes
        size = sum(abs(term.value) + term.slack for term in terms[name])
        rounding = within * max(own, shared) + (passes + run.world + 1) * shared
        slack = sum(term.slack for term in terms[name]) + rounding * size
        total = sum(term.value for term in terms[name])
        with check.explaining(partial(_divided_twice, run, got, Estimate(total, slack))):
            want = Estimate(total / run.divisor, slack / run.divisor)
            check.within(f"gradient of {name}", got, want)


def _divided_twice(run, got, total):
    if "factor" not in run.row or run.mesh.size(-1) > 1:
        return None
    divisor = run.divisor**2
    want = Estimate(total.value / divisor, total.slack / divisor).rounded(got.dtype)
    fits = holds(lambda check: check.within("gradient", got, want))
    return "The divide factor is applied twice" if fits else None


def _compare_update(check, step):
    grads = [grad for grad in step.grads.values() if grad is not None]
    narrow = coarsest(grad.dtype for grad in grads)
    norm = check_norm(check, step.norm, total_norm(grads, 2.0), narrow)
    for name, grad in step.grads.items():
        before, after = step.before[name], step.after[name]
        if grad is None:
            check.same_bits(f"{name}, which has no gradient", after, before)
        else:
            want = partial(_stepped, before, grad, norm)
            check_clipped(check, f"{name} after the step", after, want, narrow)


def _stepped(before, grad, norm, room):
    change = clipped_within(grad, norm, MAX_NORM, grad.dtype, room)
    want = Estimate(before.astype(np.float64) - RATE * change.value, RATE * change.slack)
    return want.rounded(before.dtype)
