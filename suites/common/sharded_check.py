"""Holds a sharded run to one unsharded computation, and finds the settings that make it fail."""

from collections import defaultdict
from datetime import timedelta

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from combinations import MEANINGS, case_id, own_findings
from sharded_run import MAX_NORM, RATE

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.harness.ranks.meshes import hosts
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.results import Case
from bitproof.oracle import BF16, bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.clipping import NORM_ERROR, clipped, total_norm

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
    if failed and not any(finding.expects(own_id) for finding in own_findings(backend)):
        for word in row:
            fewer = tuple(other for other in row if other != word)
            row = fewer if attempt(fewer, Check())[0] else row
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
    if run.parameters.keys() != set(run.names.values()):
        odd = sorted(run.parameters.keys() ^ set(run.names.values()))
        raise Mismatch(f"{odd[0]} is no longer tied, or is no longer a parameter")
    with np.errstate(all="ignore"):
        wanted, terms = zip(*(_expect(run, step, recipe, bits) for step in run.steps), strict=True)
        everyone = [None] * run.world
        dist.all_gather_object(everyone, terms, hosts())  # before any rank can find a mismatch
        for number, step in enumerate(run.steps):
            try:
                for name, got, want in wanted[number]:
                    check.within(name, got, want)
                _compare_gradients(check, run, step, [own[number] for own in everyone])
                _compare_update(check, step)
            except Mismatch as mismatch:
                mismatch.args = (f"step {number}: {mismatch}",)
                raise


def _expect(run, step, recipe, bits):
    """This rank's results beside what they should be, and its terms of each gradient."""
    wanted, terms = [], defaultdict(list)
    for calls, batch, results in zip(step.calls, step.data, step.results, strict=True):
        for layer, (x, dy), got in zip(calls, batch, results, strict=True):
            weight, bias = (run.names[f"{layer}.{kind}"] for kind in ("weight", "bias"))
            w, b = (step.before[name].astype(run.dtype) for name in (weight, bias))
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
        check.within(f"gradient of {name}", got, Estimate(total / run.divisor, slack / run.divisor))


def _compare_update(check, step):
    norm = total_norm([grad for grad in step.grads.values() if grad is not None], 2.0)
    error = abs(step.norm - norm) / norm
    check.at_most(
        "relative error of the norm", error, NORM_ERROR, f"{step.norm:.9g} for {norm:.9g}"
    )
    for name, grad in step.grads.items():
        before, after = step.before[name], step.after[name]
        if grad is None:
            check.same_bits(f"{name}, which has no gradient", after, before)
            continue
        change = clipped(grad, norm, MAX_NORM, grad.dtype)
        want = Estimate(before.astype(np.float64) - RATE * change.value, RATE * change.slack)
        check.within(f"{name} after the step", after, want.rounded(before.dtype))
