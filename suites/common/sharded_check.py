"""Compares a sharded run with an unsharded one, and finds the settings that make it fail."""

from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from functools import partial

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from clipping import check_clipped, check_norm, clipped_within, coarsest
from combinations import MEANINGS, case_id, fatal_findings
from sharded_run import MAX_NORM, RATE, style_of
from split_products import Split, products

from bitproof.backends import Unsupported
from bitproof.harness.ranks.meshes import hosts
from bitproof.judge.check import Check, Mismatch, holds
from bitproof.judge.results import Case
from bitproof.oracle import BF16, bounds
from bitproof.oracle.bounds import Estimate
from bitproof.oracle.clipping import total_norm

FROM_SHARD = "The weight was cast from its float32 shard, and not from the 16-bit copy"
OWN_COPIES = "Each layer has a copy of its own"
FIRST_CALL = "It lacks the term of the first call of its group"
_PATIENCE = timedelta(seconds=3)  # of a rank that has raised, for the others to do so too
_DISPENSABLE = ("odd", "fp16", "offload", "gather", "tp")  # a backend may decline these alone
_FEWEST = defaultdict(list)  # settings that are known to fail, by backend, variant and world size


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
        found = _FEWEST[backend.name, variant, world]
        row = _fewest(row, found, lambda words: attempt(words, Check(past_explained=True))[0])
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


def _fewest(row, found, fails):
    """Each try is a whole run, so an earlier answer among `found` serves each row that has it."""
    for earlier in found:
        if set(earlier) <= set(row):
            return earlier
    for word in row:
        fewer = tuple(other for other in row if other != word)
        row = fewer if fails(fewer) else row
    found.append(row)
    return row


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
        shared = _shares_amaxes(run, recipe, bits)
        expect = partial(_expect, run, recipe=recipe, bits=bits, shared=shared)
        wanted, terms = zip(*map(expect, run.steps), strict=True)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, terms, hosts())  # before any rank can find a mismatch
        replicas = everyone[run.tp_rank :: run.tp]
        for number, step in enumerate(run.steps):
            try:
                for at, (name, got, want) in enumerate(wanted[number]):
                    with check.explaining(partial(_from_shard, run, step, expect, at)):
                        check.within(name, got, want)
                _compare_gradients(check, run, step, [own[number] for own in replicas])
                _compare_update(check, step)
                if any(mismatch.explanation == FIRST_CALL for mismatch in check.mismatches):
                    break  # the next step gets that term, and computes with the old weights
            except Mismatch as mismatch:
                mismatch.args = (f"step {number}: {mismatch}",)
                raise
    for name, first in run.names.items():
        if name not in run.saved:
            raise Mismatch(f"the saved state lacks {name}")
        check.same_bits(f"{name} in the saved state", run.saved[name], run.steps[-1].after[first])


def _shares_amaxes(run, recipe, bits):
    """A split weight's parts may each have their own amax, or share one, as DTensors do."""
    if not recipe or run.tp == 1:
        return False

    step = run.steps[0]
    first = replace(step, calls=step.calls[:1], data=step.data[:1], results=step.results[:1])

    def error(shared):
        wanted = _expect(run, first, recipe, bits, shared=shared)[0]
        return sum(np.square(got.astype(np.float64) - want.value).sum() for _, got, want in wanted)

    return error(True) < error(False)


def _from_shard(run, step, expect, at):
    if "gather" not in run.row or run.cast is None:
        return None
    name, got, want = expect(step, weight_dtype=np.float32)[0][at]
    return FROM_SHARD if holds(lambda check: check.within(name, got, want)) else None


def _expect(run, step, recipe, bits, *, shared, weight_dtype=None):
    """This rank's results beside what they should be, and its replica's terms of each gradient."""
    wanted, terms = [], defaultdict(list)
    for calls, batch, results in zip(step.calls, step.data, step.results, strict=True):
        for at, (layer, (x, dy), got) in enumerate(zip(calls, batch, results, strict=True)):
            weight, bias = (run.names[f"{layer}.{kind}"] for kind in ("weight", "bias"))
            w = step.before[weight].astype(weight_dtype or run.dtype)
            b = step.before[bias].astype(run.dtype)
            split = Split(style_of(layer), run.tp, shared, shared and "gather" in run.row)
            want = products(x, w, b, dy, recipe, bits, split)
            terms[weight].append(want["wgrad"])
            terms[bias].append(want["bgrad"])
            if calls is step.calls[-1] and at < len(run.model.a.calls):
                for name in (weight, bias):
                    terms[name, FIRST_CALL].append(terms[name][-1])
            for name, side in (("y", "y"), ("dgrad", "x")):
                own = (run.part(a, layer, side) for a in (want[name].value, want[name].slack))
                wanted.append((f"{name} of {layer}", got[name], Estimate(*own)))
    return wanted, terms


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
        within = len(terms[name]) // run.replicas - passes
        size = sum(abs(term.value) + term.slack for term in terms[name])
        rounding = within * max(own, shared) + (passes + run.replicas + 1) * shared
        slack = sum(term.slack for term in terms[name]) + rounding * size
        total = sum(term.value for term in terms[name])
        first = sum(term.value for term in terms.get((name, FIRST_CALL), ()))
        with check.explaining(partial(_fault_of_fsdp2, run, got, Estimate(total, slack), first)):
            want = Estimate(total / run.divisor, slack / run.divisor)
            check.within(f"gradient of {name}", got, want)


def _fault_of_fsdp2(run, got, total, first):
    def fits(value, divisor):
        want = Estimate(value / divisor, total.slack / divisor).rounded(got.dtype)
        return holds(lambda check: check.within("gradient", got, want))

    if "factor" in run.row and run.mesh.size(-1) == 1 and fits(total.value, run.divisor**2):
        return "The divide factor is applied twice"
    if {"each", "reent", "again"} <= set(run.row) and fits(total.value - first, run.divisor):
        return FIRST_CALL
    return None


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
