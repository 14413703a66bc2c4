"""Each tensor of the export is what the original and the config call for."""

import re
from functools import cache

import numpy as np

from bitproof.backends import Unsupported
from bitproof.formats import E4M3
from bitproof.judge.claims import require
from bitproof.judge.weights.calibration import is_folded
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.coded import widened
from bitproof.judge.weights.verdict import check_weight, failure, not_finite
from bitproof.oracle import decode

PROJECTIONS = re.compile(r"\b([qkvo]|qkv|gate|up|down|gate_up)_proj$")
HEAD = re.compile(r"(head|embed_out|output)$")
CACHE = re.compile(r"\b(k|kv|output)_scale$")
ROWS = 4096  # that are compared at a time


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


def test_weight(check, export, quantized):
    entry = export.model.entries[quantized]
    if entry.scheme and entry.scheme.static_input and entry.scales:
        suffixes = (".input_scale", ".input_global_scale", "_input_scale")
        suffixes += (".activation_scale", "_activation_scale")
        if not any(entry.module + suffix in export.model.added for suffix in suffixes):
            ours = entry.factor and entry.factor.key.endswith("_global_scale")
            raise failure(Blame(entry.module + suffixes[bool(ours)], "a scale is missing"))
    if len(entry.shape) > 3:
        raise Unsupported("a quantized tensor has more than three dimensions")
    for pair in matched(export, quantized):
        coded = entry.coded(pair.own.expert)
        if export.calibration != "rotated":
            check_weight(check, pair.values(), coded, export.calibration, pair.where)
        elif not np.isfinite(coded.decoded()).all():
            raise not_finite(entry.stored.key, pair.where)
        norms = export.feeding_norms(quantized) if export.calibration == "rescaled" else None
        if norms and not is_folded(pair.values(), coded, norms):
            cause = "its columns are scaled, and no norm of its layer makes up for that"
            raise failure(Blame(entry.stored.key, cause), pair.where)
    if export.calibration == "rotated":
        raise Unsupported("it is finite, and has the right shape. Rotated values are not compared")


def test_unquantized(check, export, plain):
    """It is unchanged, apart from a cast to another dtype, and the config knows of it."""
    entry = export.model.entries[plain]
    key = entry.stored.key
    if promised(export, plain):
        raise failure(Blame(key, f"the config says {entry.scheme}, and it is not quantized"))
    moved = export.calibration == "rotated" or (
        # The factors of a weight's columns are taken out of whatever feeds it.
        export.calibration == "rescaled" and "embed" not in key and plain != "lm_head"
    )
    for pair in matched(export, plain):
        got, want = np.atleast_1d(pair.own.values(), pair.values())
        for start in range(0, len(got), ROWS):
            part, original = got[start : start + ROWS], want[start : start + ROWS]
            differing = part.view(f"u{part.itemsize}") != as_stored(original, part)
            if differing.any() and "norm" in key and part.ndim == 1:
                # llm-compressor adds 1 to the norms of Gemma and its kin, and takes it off again.
                one = part.dtype.type(1)
                differing &= part != original.astype(part.dtype) + one - one
            if differing.any() and not np.isfinite(widened(part[differing])).all():
                raise not_finite(key, pair.where)
            if differing.any() and not moved:
                at = np.unravel_index(differing.argmax(), differing.shape)
                place = [int(at[0] + start), *map(int, at[1:])]
                detail = f"at {place}, {float(original[at]):.6g} became {float(part[at]):.6g}"
                raise failure(
                    Blame(key, "it is not quantized, and has changed", detail), pair.where
                )
            if differing.any():
                raise Unsupported("calibration has changed it")
    check.at_most("changed elements", 0, 0)


def as_stored(original, like):
    with np.errstate(all="ignore"):
        return original.astype(like.dtype, copy=False).view(f"u{like.itemsize}")


def promised(export, name):
    """Whether a loader would look for codes. A config names classes, which files do not show."""
    entry = export.model.entries[name]
    if not (entry.scheme and len(entry.shape) > 1) or entry.name.endswith("bias"):
        return False
    if name == "lm_head":
        tied = export.model.config.get("tie_word_embeddings")
        return export.quantization.method in ("compressed-tensors", "modelopt") and not tied
    kinds, layers = quantized_places(export)
    return kind_of(name) in kinds or (PROJECTIONS.search(name) and layer_of(name) in layers)


@cache
def quantized_places(export):
    names = [name for name, entry in export.model.entries.items() if entry.quantized]
    return set(map(kind_of, names)), set(map(layer_of, names))


def kind_of(name):
    return re.sub(r"\d+", "#", name)


def layer_of(name):
    return re.sub(r"(?<=\d)\..*", "", name)


def test_extra(check, export, added):
    """The scales of inputs and of the KV cache come from data, so only their range is judged."""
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
    if added.endswith("weight_zero_point"):
        require(check, "it is zero", not values.any(), failure(Blame(added, "it is not zero")))
    else:
        positive = "scale" not in added or (values > 0).all()
        require(check, "its range", positive, failure(Blame(added, "a scale is not positive")))


def test_missing(lacking):
    raise failure(Blame(lacking.stored.key, "the export lacks this tensor, or a part of it"))


def test_config(check, export, file):
    """The export's files agree with each other, and describe the original's architecture."""
    ours, theirs = (settings(model.config) for model in (export.model, export.original))
    problems = export.model.problems + [
        f"config.json has {key} = {ours[key]!r}, and the original {theirs[key]!r}"
        for key in ours.keys() & theirs.keys()
        if ours[key] != theirs[key]
    ]
    tied, was_tied = export.model.ties_head, export.original.ties_head
    if tied and was_tied is False:
        problems.append("config.json ties lm_head to the embedding, and the original does not")
    if tied is False and was_tied and not any(map(HEAD.search, export.model.entries)):
        problems.append("config.json does not tie lm_head.weight, and the files lack it")
    if export.quantization.static_cache and not any(map(CACHE.search, export.model.added)):
        problems.append("the config has a static kv_cache_scheme, and the files have no k_scale")
    if not any(entry.quantized for entry in export.model.entries.values()):
        problems.append("the config says that it is quantized, and no weight is")
    require(check, "the files agree", not problems, "\n".join(sorted(problems)[:10]))


def settings(config):
    """Those that change what the model computes. Releases of transformers nest them differently."""
    found = {}
    for part in (
        config,
        config.get("text_config"),
        config.get("rope_parameters") or config.get("rope_scaling"),
    ):
        for key, value in part.items() if isinstance(part, dict) else ():
            if value is not None and re.search(
                "(_size|_layers|_heads|_eps|_theta|_act|_per_tok|factor)$", key
            ):
                found[key] = value
    return found
