"""Judges a static scale of activations on the values that it has to hold."""

import torch
from torch import Tensor

from bitproof.exports import limits, rounding
from bitproof.exports.sites import Scale
from bitproof.exports.verdicts import Verdicts

# Other text than the calibration's has larger values, and may be clipped a little.
_CLIPPED = 3.0  # times the largest value that the scale can express
_ERROR = 3.0  # times that under a scale from these very values


def fitted(x: Tensor, scale: Scale) -> Tensor:
    """The scale that these values call for, in the shape of the stored one."""
    by_head = scale.value.numel() > 1
    amax = x.abs().amax((0, 2, 3))[:, None, None] if by_head else x.abs().max()
    return (amax / rounding.RANGE[scale.bits]).clamp(min=2.0**-126)


def judge_scale(verdicts: Verdicts, mark: str, scale: Scale, x: Tensor) -> None:
    """Values that are all zero show nothing, and leave it with no verdict."""
    if not x.any():
        return
    right, check = fitted(x, scale), verdicts[mark].check
    excess = float((right / scale.value).max().nan_to_num(torch.inf, torch.inf))
    stored, plain = (
        rounding.errors(rounding.activation(x, scale.bits, own), x) for own in (scale.value, right)
    )
    error, baseline = rounding.lesser_ratio(stored, plain)
    # A value that is far out of range harms its own token, however few such tokens there are.
    limit = _ERROR
    if excess > _CLIPPED:
        error, baseline, limit = stored[0], plain[0], limits.BEHAVIOUR
    check.measure("error under the stored scale", error, limit * baseline)
    check.notes["largest value over the scale's range"] = f"{excess:.3g}"
    check.covers.add("values")
    if not error <= limit * baseline:
        cause = "clips real activations" if excess > 1 else "flushes real activations to zero"
        detail = (
            f"they reach {excess:.3g} times its range, and lose {error:.1%} where a fitting scale "
            f"loses {baseline:.1%}"
        )
        verdicts.fail(mark, f"the scale {cause}", detail)
