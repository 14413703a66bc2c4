"""Searches the definitions that specs can express for the one that a quantizer follows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import product
from typing import Any, get_args

from bitproof.recipes import MXRule, Precision, Spec, without_details

# For each kind of spec, the values to try. The first fields show on any input.
_ARITHMETIC: dict[str, dict[str, Sequence[Any]]] = {
    "float": {
        "order": ("multiply", "divide", "invert", "both"),
        "reciprocal": (False, True),
        "precision": get_args(Precision),
        "pow2": (False, True),
    },
    "mx": {"rule": get_args(MXRule), "threshold": (None, 1.5, 1.75)},
    "nvfp4": {
        "order": ("multiply", "divide"),
        "reciprocal": (False, True),
        "precision": ("float32", "input_scales"),
    },
}
# These show only on some.
_EDGE_CASES: dict[str, dict[str, Sequence[Any]]] = {
    "float": {"epsilon": (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4), "max_scale": ("float32", "input")},
    "mx": {"on_inf": ("nan", "saturate")},
    "nvfp4": {"floor": (0.0, 2.0**-9, 2.0**-6), "filler": (0.125, 1.0)},
}
_WORDS: dict[tuple[str, Any], str] = {
    ("order", "multiply"): "it multiplies by Q / amax",
    ("order", "divide"): "it divides by the scale that decodes",
    ("order", "invert"): "it multiplies by the reciprocal of amax / Q",
    ("order", "both"): "it multiplies by Q / amax, and stores amax / Q",
    ("reciprocal", True): "it computes the scale through a reciprocal",
    ("precision", "input_scales"): "it computes scales in the input's dtype",
    ("precision", "input"): "it computes in the input's dtype",
    ("pow2", True): "its scales are powers of two",
    ("pow2", False): "its scales are not powers of two",
    ("edges", "values"): "zeros, and tiles that are tiny, huge or not finite, get other bits",
}
Matches = Callable[[Spec], bool]  # whether one result of the quantizer is right under a spec


def search(spec: Spec, ordinary: Sequence[Matches], hard: Sequence[Matches]) -> Spec:
    """The definition that matches all `ordinary` results and most `hard` ones, or else `spec`."""
    choices = _ARITHMETIC.get(spec.kind)
    if not (choices and ordinary):
        return spec
    candidates = (_with(spec, zip(choices, c, strict=True)) for c in product(*choices.values()))
    for best in sorted(candidates, key=lambda other: len(changes(spec, other))):
        if all(matches(replace(best, edges="values")) for matches in ordinary):
            break
    else:
        return spec

    def misses(other: Spec, results: Iterable[Matches]) -> list[Matches]:
        return [matches for matches in results if not matches(other)]

    # A field that helps only together with open edges shows in the second round.
    edge_cases = [(name, v) for name, some in _EDGE_CASES[spec.kind].items() for v in some]
    results = [*ordinary[:2], *hard]
    missed = misses(best, results)
    for change in (*edge_cases, ("edges", "values"), *edge_cases):
        other = _with(best, [change])
        helps = other != best and any(matches(other) for matches in missed)
        if helps and len(fewer := misses(other, results)) < len(missed):
            best, missed = other, fewer
    for name in sorted(changes(spec, best).keys() - choices.keys() - {"edges"}):
        simpler = _with(best, [(name, getattr(spec, name))])
        if all(matches in missed or matches(simpler) for matches in results):
            best = simpler
    return best


def _with(spec: Spec, values: Iterable[tuple[str, Any]]) -> Spec:
    return replace(spec, **dict(values))


def changes(spec: Spec, other: Spec) -> dict[str, Any]:
    names = (item.name for item in fields(spec) if item.init)
    found = {name: getattr(other, name) for name in names}
    differing = {name: value for name, value in found.items() if value != getattr(spec, name)}
    return dict(sorted(differing.items(), key=lambda item: item[0] == "edges"))


def describe_definition(spec: Spec, other: Spec) -> str:
    parts = (
        _WORDS.get((name, value), f"its {name} is {value!r}")
        for name, value in changes(spec, other).items()
    )
    but = " apart from its edge cases" * (other.edges == "values")
    return f"another definition, which it matches bit for bit{but}: {'; '.join(parts)}"


def source_of_define(spec: Spec, other: Spec) -> str:
    """A method to paste into the backend's class."""
    given = ", ".join(f"{name}={value!r}" for name, value in changes(spec, other).items())
    handed = " and ".join(changes(without_details(spec), without_details(other)))
    handed = handed and f"    # `quantize` then gets this {handed}, and must accept it.\n"
    return (
        f"def define(self, spec):\n{handed}"
        "    from dataclasses import replace\n\n"
        f"    return replace(spec, {given}) if spec.kind == {spec.kind!r} else spec"
    ).replace("'", '"')
