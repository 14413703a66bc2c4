"""What an audit tells beside its verdict, for the terminal, the page and the summary alike."""

import math
import re
from collections.abc import Iterable, Mapping

from bitproof.judge.results import Case, Verdict
from bitproof.report.model import Quantization, Survey

ROLES = ("input", "weight", "gradient")
MEASURES = tuple(Quantization.model_fields)
SHADES = 5
_OF_WEIGHTS = "gradient", "update"
LAWS = (
    *("gemm", "layer", "attention", "causal", "leak", "labels", "recompute", "compiled"),
    *("backward", "derivative", *_OF_WEIGHTS),
)
_BADNESS = "skipped", "passed", "known", "failed", "error"
_FULL = (
    "whether the gradient is the loss's derivative, the true clipped norm, and leaks between tokens"
)
_NAMED = 4  # weights that a line names
_FAINTEST = {"error": 0.03, "underflow": 0.001, "saturation": 0.0001}  # of the second shade


def facts(survey: Survey) -> dict[str, str]:
    steps = ", ".join(map(str, survey.steps[:12])) + ", ..." * bool(survey.steps[12:])
    ranks = f" on {survey.ranks} ranks" if survey.ranks > 1 else ""
    found = {
        "steps judged": (steps or "none") + ranks,
        "coverage": coverage(survey),
        "layout": "; ".join(survey.layout),
        "GEMM FLOPs": _shares(survey.flops),
        "weights": _shares(survey.weights),
        "left in high precision": ", ".join(survey.left_out[:_NAMED]),
    }
    if more := len(survey.left_out[_NAMED:]):
        found["left in high precision"] += f" and {more} more"
    found |= {f"gradient of {name}": text for name, text in survey.gradients.items()}
    found["changes to gradients"] = "; ".join(survey.changes[:_NAMED])
    if survey.lost_updates is not None:
        found["updates lost to rounding"] = f"{survey.lost_updates:.1%}"
    limits = (f"{100 * limit:.2g}% {kind}" for kind, limit in sorted(survey.detects.items()))
    found["least error that fails"] = ", ".join(limits)
    if survey.coverage and not survey.coverage.derivative:
        found["--level full would add"] = _FULL
    return {name: text for name, text in found.items() if text}


def laws(cases: Iterable[Case]) -> tuple[list[str], dict[str, dict[str, Verdict]]]:
    """The kinds of case that judge modules, and for each module the worst verdict of each kind."""
    rows: dict[str, dict[str, Verdict]] = {}
    for case in cases:
        kind, _, subject = case.id.partition("/")
        module = subject.partition("-")[0].partition("@")[0]
        if kind in _OF_WEIGHTS:
            module = module.rpartition(".")[0]
        if kind in LAWS and module:
            row = rows.setdefault(module, {})
            row[kind] = max(row.get(kind, "skipped"), case.verdict, key=_BADNESS.index)
    kinds = [kind for kind in LAWS if any(kind in row for row in rows.values())]
    return kinds, dict(sorted(rows.items(), key=lambda row: re.sub(r"\d+", _padded, row[0])))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(8)


def coverage(survey: Survey) -> str:
    if (found := survey.coverage) is None:
        return ""
    parts = [(found.trained, "trained weights"), (found.linear, "linear weights")]
    parts += [(found.derivative, "modules' derivatives")] if found.derivative else []
    return ", ".join(f"{share} {what}" for share, what in parts if share.total) or "none"


def _shares(counts: Mapping[str, int]) -> str:
    total = sum(counts.values()) or 1
    return ", ".join(f"{count / total:.1%} {name}" for name, count in counts.items())


def quantized(survey: Survey) -> dict[str, dict[str, Quantization]]:
    return {name: layer.roles for name, layer in survey.layers.items() if layer.roles}


def shade(measure: str, value: float) -> int:
    """From 0 to SHADES - 1. The error doubles from one to the next, and a share grows tenfold."""
    if not value >= _FAINTEST[measure]:
        return 0
    steps = math.log(min(value, 1) / _FAINTEST[measure], 2 if measure == "error" else 10)
    return min(1 + int(steps), SHADES - 1)


def strips(survey: Survey, width: int) -> list[tuple[str, list[int | None], str]]:
    """For each measure and role: a shade for each run of layers, and the worst layer."""
    layers = quantized(survey)
    run = -(-len(layers) // width)
    rows = []
    for measure in MEASURES:
        for role in ROLES:
            values = {
                n: getattr(roles[role], measure) for n, roles in layers.items() if role in roles
            }
            if not any(values.values()):
                continue
            names = list(layers)
            runs = (
                [values[n] for n in names[i : i + run] if n in values]
                for i in range(0, len(names), run)
            )
            worst = max(values, key=values.__getitem__)
            shades = [shade(measure, max(some)) if some else None for some in runs]
            rows.append((f"{measure}, {role}", shades, f"{values[worst]:.2%} in {worst}"))
    return rows
