"""Each tensor of the export is what the original and the config call for."""

import re

import numpy as np

from bitproof.backends import Unsupported
from bitproof.exports import limits, settings
from bitproof.exports.verdicts import Verdict
from bitproof.formats import E4M3
from bitproof.judge.check import Check, Mismatch
from bitproof.judge.claims import require
from bitproof.judge.weights.causes import NOT_NEAREST, Blame
from bitproof.judge.weights.coded import widened
from bitproof.judge.weights.plain import CHANGED
from bitproof.judge.weights.verdict import failure, not_finite
from bitproof.oracle import decode
from bitproof.stored.checkpoint.model import NO_INVERSE, SMALLEST_SCALE, canonical

HEAD = re.compile(r"(head|output)$")
CACHE = re.compile(r"\b(k|kv|output)_scale$")


def matched(export, name):
    """Each tensor or expert with its original, which must have its shape."""
    key = export.model.entries[name].stored.key
    for pair in export.pairs[name]:
        if not pair.parts:
            raise failure(Blame(key, "the original has no such tensor"), pair.where)
        if pair.shape != pair.own.shape:
            detail = f"it is {list(pair.own.shape)}, and the original {list(pair.shape)}"
            turned = pair.shape == pair.own.shape[::-1]
            cause = "the weight is transposed" if turned else "it has another shape"
            raise failure(Blame(key, cause, detail), pair.where)
        yield pair


def test_weight(check, gate, export, quantized):
    entry = export.model.entries[quantized]
    has_input_scale = export.model.input_scale(entry)
    if entry.scheme and entry.scheme.input_bits and entry.scales and not has_input_scale:
        is_global = entry.factor and entry.factor.key.endswith("_global_scale")
        key = f"{entry.module}.input_{'global_' if is_global else ''}scale"
        raise failure(Blame(key, "a scale is missing"))
    if len(entry.shape) > 3:
        raise Unsupported("a quantized tensor has more than three dimensions")
    judge_values(check, gate, quantized)
    if culprit := gate.fusing_problems.get(quantized):
        raise failure(culprit)


def test_unquantized(check, gate, export, plain):
    entry = export.model.entries[plain]
    key = entry.stored.key
    if plain.endswith("#"):
        raise failure(Blame(key, "it is left beside its quantized form, and a loader may take it"))
    if gate.expects_codes(plain):
        cause = f"the config says {entry.scheme}, and it is not quantized"
        raise failure(Blame(key, cause, "list it among the modules that are left out"))
    judge_values(check, gate, plain)
    if culprit := gate.fusing_problems.get(plain):
        raise failure(culprit)


def judge_values(check, gate, name):
    """Each tensor or expert is a plain rounding or copy, or running its block has explained it."""
    export, unexplained = gate.export, False
    verdicts = gate.verdicts_of(key := export.model.entries[name].stored.key)
    for pair in matched(export, name):
        comparison = export.compare(pair.own)
        own = [
            verdict for mark, verdict in verdicts.items() if pair.where in ("", mark[len(key) :])
        ]
        if comparison.is_plain:
            own.insert(0, Verdict(comparison.check))
        elif not own or any(v.problem and v.has_plain_input for v in own):
            mismatch = plain_mismatch(check, export, pair)
            if not own and may_be_calibrated(export, comparison, mismatch):
                unexplained = True
            elif not own or mismatch.cause != NOT_NEAREST or own[0].problem.cause == NOT_NEAREST:
                raise mismatch
        for verdict in own:
            verdict.report(check)
    if unexplained:
        raise Unsupported(f"calibration may have changed it, and {gate.why_not_run}")


def plain_mismatch(check, export, pair):
    """How it differs from the original, with the cause."""
    try:
        export.check(own := Check(), pair)
    except Mismatch as mismatch:
        check.map, check.figures = own.map, own.figures
        return mismatch
    raise AssertionError("it was no plain rounding a moment ago")


def may_be_calibrated(export, comparison, mismatch):
    """For a tensor of a model that could not be run. This only chooses between 1 and 3."""
    figures = comparison.check.figures
    if mismatch.harm == "not-finite" or not export.has_moved_weights:
        return False
    if export.has_changed_inputs and (figures or mismatch.cause == CHANGED):
        return True
    is_near = figures.get("error", np.inf) <= limits.ERROR * figures.get("expected", 0)
    return comparison.is_moved_throughout and is_near


def test_extra(check, gate, export, added):
    """What the exporter has added beside the weights, such as the scale of an input."""
    stored = export.model.added[added]
    if added in export.original.tensors and not export.original.quantization:
        same = np.array_equal(stored.read(), export.original.tensors[added].read())
        require(check, "it is unchanged", same, failure(Blame(added, "it has changed")))
        return
    if re.search("(weight|proj)_(global_)?scale", added):
        raise failure(Blame(added, "no quantized weight uses this scale"))
    values = decode(stored.read(), E4M3) if stored.dtype == "F8_E4M3" else widened(stored.read())
    if not np.isfinite(values).all():
        raise not_finite(added)
    if added.endswith("_zero_point"):
        require(check, "it is zero", not values.any(), failure(Blame(added, "it is not zero")))
    elif added.endswith(".weight_shape"):
        entry = export.model.entries.get(canonical(added.removesuffix("_shape")))
        fits = bool(entry) and values.tolist() == list(entry.shape)
        require(check, "it is true", fits, failure(Blame(added, "it is not its weight's shape")))
    else:
        judge_added(check, gate, added, values)


def judge_added(check, gate, key, values):
    if "scale" in key:
        least = float(values.min(initial=1))
        require(check, "its sign", least > 0, failure(Blame(key, "a scale is not positive")))
        too_small = failure(Blame(key, NO_INVERSE, f"it is {least:.3g}"))
        require(check, "it can be inverted", least >= SMALLEST_SCALE, too_small)
    verdicts = gate.verdicts_of(key)
    for verdict in verdicts.values():
        verdict.report(check)
    # A factor or a rotation that has been applied is judged with the weights that make up for it.
    if gate.run and key in gate.run.extras.used:
        check.at_most("it is applied", 0, 0)
    elif not (verdicts or key.endswith("_scale_ub")):
        raise Unsupported(f"its value is not judged: {gate.why_not_run}")


def test_missing(lacking):
    raise failure(Blame(lacking.stored.key, "the export lacks this tensor, or a part of it"))


def test_config(check, export, file):
    """The export's files agree with each other, and describe the original's architecture."""
    problems, doubt = settings.differences(export.model.config, export.original.config)
    problems += export.model.problems
    tied, was_tied = export.model.ties_head, export.original.ties_head
    if tied and was_tied is False:
        problems.append("config.json ties lm_head to the embedding, and the original does not")
    if tied is False and was_tied and not any(map(HEAD.search, export.model.entries)):
        problems.append("config.json does not tie lm_head.weight, and the files lack it")
    quantization = export.quantization
    promises_scales = quantization.static_cache and quantization.method != "modelopt"
    if promises_scales and not any(map(CACHE.search, export.model.added)):
        problems.append("the config has a static kv_cache_scheme, and the files have no k_scale")
    is_quantized = any(entry.quantized for entry in export.model.entries.values())
    if not is_quantized and (quantization.schemes or not quantization.static_cache):
        problems.append("the config says that it is quantized, and no weight is")
    require(check, "the files agree", not problems, "\n".join(sorted(problems)[:10]))
    if doubt:
        raise Unsupported(doubt)
