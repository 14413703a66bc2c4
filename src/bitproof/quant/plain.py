"""The passes over a whole matrix in plain torch, which serve any format on any device.

They are the definition: each function here has a faster namesake in `cpu.quantizers` and `cuda`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.formats import Format
from bitproof.quant import elements
from bitproof.quant.tiles import grid, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import HADAMARD_SIGNS, Tile


def operand(x: Tensor, columnwise: bool, rotated: bool) -> Tensor:
    """Prepare x for `tile_amax` and `encode`: transpose it, and Hadamard-transform it, if asked."""
    x = contiguous(x.t() if columnwise else x)
    return (hadamard(x) if rotated else x).float()


def contiguous(x: Tensor) -> Tensor:
    return x.contiguous()


@ieee
def hadamard(x: Tensor) -> Tensor:
    """Transform each group of 16 along a row, and round to bf16. A short group is zero-padded.

    The sum is written out, since a matmul's order and precision differ between devices.
    """
    padded = F.pad(x.float(), (0, -x.shape[1] % 16))
    terms = padded.reshape(padded.numel() // 16, 16) * 0.25
    negated = [
        [sign * (-1) ** (i & j).bit_count() < 0 for j in range(16)]
        for i, sign in enumerate(HADAMARD_SIGNS)
    ]
    total = torch.zeros_like(terms)
    for term, minus in zip(terms.split(1, 1), torch.tensor(negated, device=x.device), strict=True):
        total += torch.where(minus, -term, term)
    # XLA drops the addition to the initial +0, and so could return -0.
    total = total.masked_fill(total == 0, 0)
    return total.view(padded.shape).bfloat16()


@ieee
def tile_amax(x: Tensor, tile: Tile, *, skip_nan: bool) -> Tensor:
    """The largest magnitude in each tile. Edge tiles are smaller, and an empty one gives 0."""
    down, across = grid(x.shape, tile)
    if x.numel() == 0:
        return x.new_zeros(down, across)
    size = x.abs()
    if skip_nan:
        size.masked_fill_(size.isnan(), 0)
    height, width = (min(t or n, n) for n, t in zip(x.shape, tile, strict=True))
    padding = (0, across * width - x.shape[1], 0, down * height - x.shape[0])
    if any(padding):
        size = F.pad(size, padding)
    return size.reshape(down, height, across, width).amax(dim=3).amax(dim=1)


@ieee
def encode(
    x: Tensor,
    multiplier: Tensor,
    tile: Tile,
    fmt: Format,
    noise: Tensor | None = None,
    *,
    keep_zeros: bool = False,
    packed: bool = True,
) -> Tensor:
    """The codes of x times its tile's multiplier. With `keep_zeros`, 0 * inf is 0."""
    scaled = x * spread(multiplier, tile, x.shape)
    codes = elements.rounded(torch.where(x == 0, x, scaled) if keep_zeros else scaled, fmt, noise)
    return elements.pack(codes, fmt) if packed else codes


@ieee
def decode(
    codes: Tensor,
    columns: int,
    fmt: Format,
    factors: Tensor,
    tile: Tile,
    *,
    divide: bool = False,
    tensor_factor: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Multiply or divide each value by its tile's factor, then apply a float64 `tensor_factor`."""
    values = elements.decode(elements.unpack(codes, fmt, columns), fmt)
    factors = spread(factors, tile, values.shape)
    values = values / factors if divide else values * factors
    return (values if tensor_factor is None else (values * tensor_factor).float()).to(dtype)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """The entry for each code, in a table of 256."""
    return table[codes.int()]
