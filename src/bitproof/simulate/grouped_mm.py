"""`_scaled_grouped_mm`: torch's own rules of shapes, and then one simulated GEMM for each group."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from bitproof.devices import SIMULATED_GPUS
from bitproof.simulate import rules
from bitproof.simulate.operands import Operand, Scaling, blocks, round_up
from bitproof.simulate.scaled_mm import multiply


def kernels(gpu: str) -> dict[str, Callable[..., Tensor]]:
    return {"_scaled_grouped_mm": partial(_scaled_grouped_mm, gpu)}


def _scaled_grouped_mm(
    gpu: str,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    output_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    fast: bool = False,
) -> Tensor:
    given = (_on_meta(t) for t in (a, b, a_scale, b_scale, ends, bias, output_scale))
    shape = torch.ops.aten._scaled_grouped_mm(*given, dtype).shape
    scaling = Scaling.MX if a_scale.dtype == torch.float8_e8m0fnu else Scaling.ROW
    major = 10 if scaling == Scaling.MX else 9
    rules.require(SIMULATED_GPUS[gpu][0] == major, f"it needs compute capability {major}.0")
    if ends is None or a.ndim != 2:
        raise NotImplementedError("the simulation groups the rows of a matrix, or its columns")
    spans = [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
    right = b.transpose(-2, -1)
    if along_depth := b.ndim == 2:
        rules.require(not (ends % 16).any(), "groups along K must be multiples of 16")
        codes = [a[:, span] for span in spans], [right[:, span] for span in spans]
    else:
        codes = [a[span] for span in spans], list(right)
    sides = map(partial(_operands, scaling), codes, (a_scale, b_scale))
    out = torch.full(
        shape, torch.nan, dtype=torch.bfloat16
    )  # rows past the last end are not written
    for group, (span, *operands) in enumerate(zip(spans, *sides, strict=True)):
        product = multiply(gpu, operands[0], operands[1], None, torch.bfloat16, fast)
        out[group if along_depth else span] = product
    return out


def _operands(scaling: Scaling, groups: list[Tensor], scales: Tensor) -> Iterator[Operand]:
    """Each group's scales follow those of the one before it. Swizzled ones are whole tiles."""
    rest = scales.flatten()
    for codes in groups:
        rows, depth = codes.shape
        size = (
            round_up(rows, 128) * round_up(blocks(depth, 32), 4) if scaling == Scaling.MX else rows
        )
        rules.require(len(rest) >= size, "the scales end before the last group")
        yield Operand(codes, scaling, rest[:size])
        rest = rest[size:]


def _on_meta(x: Tensor | None) -> Tensor | None:
    return (
        None
        if x is None
        else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    )
