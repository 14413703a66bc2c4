"""Comparisons that have no size, and the words for a result that is off by a factor."""

from bitproof.judge.check import Check, Mismatch


def require(check: Check, claim: str, holds: bool, problem: str | Mismatch) -> None:
    """A comparison that has no size: it holds or it does not."""
    check.measure(claim, not holds, 0)
    if not holds:
        raise Mismatch(problem) if isinstance(problem, str) else problem
    check.covers.add("values")


def times(ratio: float) -> str:
    """Such as "4 times too small", for a result that is `ratio` times the right one."""
    if ratio <= 0:
        return "zero" if ratio == 0 else "of the wrong sign"
    factor = max(ratio, 1 / ratio)
    digits = ".0f" if 1e3 <= factor < 1e9 else ".4g"
    return f"{factor:{digits}} times too {'large' if ratio > 1 else 'small'}"
