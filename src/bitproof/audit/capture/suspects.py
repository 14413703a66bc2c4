"""Chooses the rows and columns of a product that are judged.

For random signs r, C r is compared with A (B^T r), and likewise by columns. The lines where the two
differ most join the sample, so a fault anywhere in the matrix is found. The comparison gives no
verdict. So it needs no tolerance, and cannot raise a false alarm.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bitproof.audit.capture import sampling
from bitproof.audit.capture.matrices import Matrix

GUIDED = 4  # lines of each side
_DAMPING = 0.05  # of the mean size. Without it, rows that are nearly zero would always be chosen
_Chunks = Callable[[], Iterator[tuple[slice, Tensor]]]


def blind(length: int, turn: int, device: torch.device, count: int = sampling.SIDE) -> Tensor:
    """The two edges, and lines that move with each turn."""
    if length <= sampling.SIDE:
        return sampling.lines_on(device, length)
    edges = sampling.lines_on(device, length, 2)
    return torch.cat([edges, sampling.lines_on(device, length, count - 2, turn)])


def lines(
    left: Matrix,
    right: Matrix,
    result: Tensor,
    turn: int,
    *,
    added: Tensor | None = None,
    factors: tuple[float, float] = (1, 1),
) -> tuple[Tensor, Tensor]:
    """For `result = alpha * left @ right^T + beta * added`. The guided lines come last."""
    chosen = [blind(n, turn, result.device, sampling.SIDE - GUIDED) for n in result.shape]
    if max(result.shape) > sampling.SIDE and result.numel():
        for side, residual in enumerate(_residuals(left, right, result, turn, added, factors)):
            if len(residual) > sampling.SIDE:
                others = residual.index_fill(0, chosen[side], -1)
                chosen[side] = torch.cat([chosen[side], others.topk(GUIDED).indices])
    return chosen[0], chosen[1]


def batch(left: Tensor, right: Tensor, result: Tensor, turn: int) -> Tensor:
    """The index of the most suspect product of `result = left @ right^T`, of which each is 3-D."""
    signs = sampling.signs(result.shape[2], turn, result.device)
    step = max(sampling.CHUNK // max(t[0].numel() for t in (left, right, result)), 1)
    worst = []
    for start in range(0, len(result), step):
        a, b, c = (t[start : start + step].float() for t in (left, right, result))
        exact = a @ (b.mT @ signs)
        size = exact.norm(dim=2)
        size = size + _DAMPING * size.mean(1, keepdim=True)
        worst.append(_relative((c @ signs - exact).norm(dim=2), size).amax(1))
    return torch.cat(worst).topk(1).indices


def _residuals(
    left: Matrix,
    right: Matrix,
    result: Tensor,
    turn: int,
    added: Tensor | None,
    factors: tuple[float, float],
) -> Iterator[Tensor]:
    """Of each row, and then of each column.

    The signs are the left operand, since a CPU's GEMM is several times slower on few columns.
    """
    alpha, beta = factors
    signs = [sampling.signs(n, 2 + turn, result.device).T for n in result.shape]
    by_row, by_column = [], []
    for rows in sampling.chunks(*result.shape):
        product = result[rows].float()
        product = product if added is None else product - beta * added[rows].float()
        by_row.append(signs[1] @ product.T)
        by_column.append(signs[0][:, rows] @ product)
    got = torch.cat(by_row, 1), sum(by_column[1:], by_column[0])
    sides = _chunks(left), _chunks(right)
    mixed, norms = zip(*map(_mixed, sides, signs), strict=True)
    for own, other in ((0, 1), (1, 0)):
        exact = alpha * torch.cat([mixed[other] @ chunk.T for _, chunk in sides[own]()], 1)
        typical = abs(alpha) * norms[other].norm() / max(left.depth, 1) ** 0.5
        size = _norms(exact.T) + norms[own] * typical * sampling.SIDE**0.5
        yield _relative(_norms((got[own] - exact).T), size + _DAMPING * size.mean())


def _chunks(matrix: Matrix) -> _Chunks:
    """A small matrix is decoded once. A large one is decoded in pieces, for each reading."""
    slices = list(sampling.chunks(len(matrix), matrix.depth))
    if len(slices) == 1:
        return [(slices[0], matrix.decoded(slices[0]))].__iter__
    return lambda: ((rows, matrix.decoded(rows)) for rows in slices)


def _mixed(chunks: _Chunks, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of a matrix's rows under these signs, and the norm of each row."""
    sums, norms = zip(*((signs[:, rows] @ c, _norms(c)) for rows, c in chunks()), strict=True)
    return sum(sums[1:], sums[0]), torch.cat(norms)


def _norms(rows: Tensor) -> Tensor:
    """On a CPU, `norm` is ten times slower across memory than along it."""
    return rows.norm(dim=1) if rows.stride(1) == 1 else rows.square().sum(1).sqrt()


def _relative(error: Tensor, size: Tensor) -> Tensor:
    return (error / (size + torch.finfo(torch.float32).tiny)).nan_to_num(torch.inf)
