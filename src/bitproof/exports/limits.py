"""Judges a weight that is no plain rounding of the original against its unquantized twin.

docs/exports.md gives the reason for each limit.
"""

import torch
from torch import Tensor

from bitproof.exports import rounding
from bitproof.exports.sites import Piece
from bitproof.judge.check import Check
from bitproof.judge.claims import times
from bitproof.recipes import Tile

# Times the error of plain rounding: in a block's output, in a linear map's, and in its weight.
BEHAVIOUR, _OUTPUT, ERROR = 1.5, 2.0, 3.0
TOO_FAR = "it is farther from its original than calibration explains"
_ROUNDED = 1.1  # a weight with more than that has been moved on purpose
_GAINS = 0.6, 1.4  # of a row or a tile
_SEARCHED_GAINS = 0.4, 1.4  # AutoRound tries scales down to half of the fitting one
_DEVIATIONS = 10  # of the noise of such a gain
_TOKENS = 128
_BF16 = 2.0**-8


def relative(error: Tensor, like: Tensor) -> float:
    size = like.norm().clamp(min=2.0**-126)
    return float((error.norm() / size).nan_to_num(torch.inf, torch.inf))


def format_error(piece: Piece) -> float:
    assert piece.twin is not None
    assert piece.baseline is not None
    return max(relative(piece.baseline - piece.twin, piece.twin), _BF16)


def judge_moved(check: Check, piece: Piece, x: Tensor) -> tuple[str, str] | None:
    """The cause and the detail of what is wrong with it, if anything. `x` is its input."""
    stored, twin, baseline = piece.stored, piece.twin, piece.baseline
    assert stored is not None
    assert twin is not None
    assert baseline is not None
    difference, expected = stored - twin, format_error(piece)
    error = relative(difference, twin)
    # GPTQ moves errors into the channels whose inputs are small, where they do little harm.
    excess, sizes = error / expected, x.square().mean(0).sqrt()
    if piece.scheme and sizes.any():
        excess = min(excess, relative(difference * sizes, (baseline - twin) * sizes))
    check.measure("error of a calibrated weight, over the format's", excess, ERROR)
    if piece.scheme:
        check.figures = {"expected": expected, "error": min(error, 1e30)}
    gain = float((stored * twin).sum() / (baseline * twin).sum()) if twin.any() else 1.0
    check.measure("gain of a calibrated weight, less 1", abs(gain - 1), expected / 2)
    has_gain = not abs(gain - 1) <= expected / 2
    if has_gain and (excess <= ERROR or relative(stored / gain - twin, twin) <= ERROR * expected):
        return "a scale is wrong by one factor", f"the weight decodes {times(gain)}"
    if excess > ERROR:
        detail = f"its error is {error:.2%}, where the format gives {expected:.2%}"
        return TOO_FAR, detail
    # GPTQ may move one large element, and so most of a small tile, as far as a wrong scale would.
    own = piece.scheme.tile if piece.scheme else (1, None)
    is_telling = own[0] != 1 or error <= _ROUNDED * expected
    gains = _SEARCHED_GAINS if piece.comparison.is_searched else _GAINS
    for tile in dict.fromkeys([(1, None), own if is_telling else (1, None)]):
        if wrong := _wrong_tile(difference, twin, max(expected, error), tile, gains):
            return "scales do not belong to their codes", wrong
    if piece.scheme and x.any():
        x = x[:: max(len(x) // _TOKENS, 1)]
        want = x @ twin.T
        found, plain = rounding.lesser_ratio(
            *(rounding.errors(x @ weight.T, want) for weight in (stored, baseline))
        )
        check.measure("error of its output", found, _OUTPUT * plain)
        if found > _OUTPUT * plain:
            detail = f"its output is off by {found:.2%}, and that of plain rounding by {plain:.2%}"
            return "it is worse than plain rounding", detail
    check.covers |= {"values", "weights"} if piece.scheme and twin.any() else {"values"}
    return None


def _wrong_tile(
    difference: Tensor, twin: Tensor, error: float, tile: Tile, allowed: tuple[float, float]
) -> str | None:
    """One whose gain is far from 1, and too far for the weight's `error` to make by chance."""
    errors, values = (rounding.tiles_of(x, tile) for x in (difference, twin))
    power = values.square().sum((1, 3))
    gains = (errors * values).sum((1, 3)) / power
    # A row shares its scale with others, or gets their errors, so it may be as noisy as they are.
    typical = error * twin.square().mean().sqrt()
    noise = (error * values.square().mean((1, 2, 3)).sqrt()).clamp(min=typical)[:, None]
    is_far = (1 + gains < allowed[0]) | (1 + gains > allowed[1])
    wrong = is_far & (gains.abs() * power.sqrt() > _DEVIATIONS * noise)
    if not wrong.any():
        return None
    at = wrong.nonzero()[0].tolist()
    kind = "row" if tile == (1, None) else "tile"
    return f"the {kind} at {at[: 1 + (kind == 'tile')]} is {times(1 + float(gains[*at]))}"
