"""The specs that a quantizer is checked on.

They are the recipe's own specs, plus one variant for each field that can change.
"""

from dataclasses import replace
from functools import cache
from typing import get_args

from bitproof.backends import Unsupported
from bitproof.formats import E4M3, E5M2
from bitproof.recipes import FloatScaling, MXRule, MXScaling, NVFP4Scaling, is_stochastic


def nearest(spec):
    """The spec with stochastic rounding off."""
    return replace(spec, stochastic=False) if is_stochastic(spec) else spec


def _with_variants(spec):
    yield spec
    if isinstance(spec, NVFP4Scaling):
        yield replace(spec, hadamard=False)
        return
    is_fp8 = spec.format in (E4M3, E5M2)
    if is_fp8:
        yield replace(spec, format=E5M2 if spec.format == E4M3 else E4M3)
    if isinstance(spec, FloatScaling):
        yield replace(spec, format=E4M3, pow2=not spec.pow2)
        if spec.tile[0] != 128:
            yield replace(spec, format=E4M3, epsilon=2.0**-14)
    if isinstance(spec, MXScaling):
        yield from (replace(spec, rule=rule) for rule in get_args(MXRule))
        if is_fp8:  # "even" is the one rule that depends on the width of the mantissa
            yield replace(spec, format=E5M2, rule="even")


@cache
def variants(backend, recipe):
    """Each spec in the backend's own definition, with None, or else with why it is not offered."""
    found = {}
    for own in recipe.specs:
        for spec in _with_variants(nearest(own)):
            try:
                defined = backend.define(spec)
            except Unsupported as reason:
                found[spec] = str(reason) or "the backend gave no reason"
            else:
                found[defined] = backend.why_no_spec(defined)
    return found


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
