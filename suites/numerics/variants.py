"""The specs that stand for a recipe in the quantizer checks: its own, and each switch thrown."""

from contextlib import suppress
from dataclasses import replace
from typing import get_args

from bitproof.backends import Unsupported
from bitproof.formats import E4M3, E5M2
from bitproof.recipes import FloatScaling, MXRule, MXScaling, NVFP4Scaling, is_stochastic


def nearest(spec):
    return replace(spec, stochastic=False) if is_stochastic(spec) else spec


def _switches(spec):
    yield spec
    if isinstance(spec, NVFP4Scaling):
        yield replace(spec, hadamard=False)
        return
    yield replace(spec, format=E5M2 if spec.format == E4M3 else E4M3)
    if isinstance(spec, FloatScaling):
        yield replace(spec, format=E4M3, pow2=not spec.pow2)
        if spec.tile[0] != 128:
            yield replace(spec, format=E4M3, epsilon=2.0**-14)
    if isinstance(spec, MXScaling):
        yield from (replace(spec, rule=rule) for rule in get_args(MXRule))
        yield replace(spec, format=E5M2, rule="even")  # the one rule that reads the mantissa width


def variants(subject, recipe):
    found = {}
    for own in recipe.specs:
        for spec in _switches(nearest(own)):
            with suppress(Unsupported):
                found[subject.define(spec)] = None
    return [spec for spec in found if not subject.why_not(spec)]


def label(recipe_name, spec):
    words = [recipe_name, spec.format.name]
    if isinstance(spec, MXScaling):
        words.append(spec.rule)
    elif spec.tile[1]:
        words.append("{}x{}".format(*spec.tile))
    words += [flag for flag in ("pow2", "hadamard") if getattr(spec, flag, False)]
    if getattr(spec, "epsilon", 0) > 1e-12:
        words.append("epsilon")
    return ".".join(words)
