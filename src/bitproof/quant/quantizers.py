"""The quantizers, in plain torch. Every operation is one float32 operation, unless it says not."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.formats import E2M1, E4M3
from bitproof.quant.elements import FLOAT32_MAX, cast, decode, e8m0_reciprocal, pack
from bitproof.quant.tensor import NVFP4_RANGE
from bitproof.quant.tiles import spread, tile_amax
from bitproof.quant.xla import ieee
from bitproof.recipes import (
    HADAMARD_SIGNS,
    DelayedScaling,
    FloatScaling,
    MXScaling,
    NVFP4Scaling,
    Spec,
    Tile,
    is_stochastic,
    rotates,
)

_FRACTION = 0x7FFFFF  # the mantissa field of a float32
Scaled = tuple[Tensor, list[Tensor]]  # the elements just before their cast, and the scales
# Given the amax of each tile of a shard, returns that of the same tiles of the whole matrix.
Share = Callable[[Tensor, Tile], Tensor]


@ieee
def divide(a: Tensor | float, b: Tensor | float, *, like: Tensor) -> Tensor:
    """A true division. With a Python number on one side, torch may multiply by a reciprocal."""
    a, b = (v if isinstance(v, Tensor) else torch.full_like(like, v) for v in (a, b))
    return a / b


@ieee
def quantize_matrix(
    x: Tensor,
    spec: Spec,
    columnwise: bool,
    scale: Tensor | None,
    share: Share = lambda amax, tile: amax,
) -> list[Tensor]:
    """The codes, then the scales in the order of `spec.scale_names`."""
    matrix = (x.t() if columnwise else x).contiguous().float()
    if columnwise and rotates(spec):
        matrix = hadamard(matrix).float()
    match spec:
        case FloatScaling():
            scaled, scales = _float(matrix, spec, x.dtype, share)
        case DelayedScaling():
            scale = matrix.new_ones(1, 1) if scale is None else scale.reshape(1, 1)
            scaled, scales = matrix * scale, [scale.reciprocal()]
        case MXScaling():
            scaled, scales = _mx(matrix, spec, share)
        case NVFP4Scaling():
            scaled, scales = _nvfp4(matrix, spec, share)
    codes = pack(cast(scaled, spec.format, stochastic=is_stochastic(spec)), spec.format)
    return [tensor.contiguous() for tensor in (codes, *scales)]


@ieee
def hadamard(x: Tensor) -> Tensor:
    """Transform each run of 16 along a row, and round to bf16. A short run is padded with zeros.

    The sum is written out, since a matmul's order and precision differ between devices.
    """
    padded = F.pad(x.float(), (0, -x.shape[1] % 16))
    runs = padded.reshape(padded.numel() // 16, 16)
    weights = runs.new_tensor(
        [
            [sign * (-1) ** (i & j).bit_count() / 4 for j in range(16)]
            for i, sign in enumerate(HADAMARD_SIGNS)
        ]
    )
    total = torch.zeros_like(runs)
    for i in range(16):
        total += runs[:, i : i + 1] * weights[i]
    return total.view(padded.shape).bfloat16()


def _float(x: Tensor, spec: FloatScaling, dtype: torch.dtype, share: Share) -> Scaled:
    amax = share(tile_amax(x, spec.tile, skip_nan=spec.convention == "te"), spec.tile)
    if spec.convention == "te":
        amax = amax.clamp(min=spec.epsilon)
        largest = torch.finfo(dtype).max if spec.max_scale == "input" else FLOAT32_MAX
        scale = divide(spec.format.max, amax, like=amax).nan_to_num(posinf=largest)
        scale = scale.masked_fill((amax == 0) | amax.isinf(), 1.0)
    else:
        wide = amax.double().clamp(min=spec.epsilon)
        scale = divide(spec.format.max, wide, like=wide).float()
    if spec.pow2:
        floored = (scale.view(torch.int32) & ~_FRACTION).view(torch.float32)
        scale = torch.where(scale.isnan(), scale, floored)
    stored = scale.reciprocal() if spec.convention == "te" else scale
    return x * spread(scale, spec.tile, x.shape), [stored]


def _mx(x: Tensor, spec: MXScaling, share: Share) -> Scaled:
    fmt = spec.format
    amax = share(tile_amax(x, spec.tile, skip_nan=False), spec.tile)
    nan, infinite = amax.isnan(), amax.isinf()
    amax = amax.masked_fill(nan, 0)
    if spec.rule == "rceil":
        bits = (amax * (1 / fmt.max)).view(torch.int32)
        # Up to the subnormal 2^-127, whose bits are 1 << 22, the smallest scale is enough.
        exponent = ((bits + _FRACTION) >> 23).masked_fill(bits <= 1 << 22, 0)
    else:
        carry = {"floor": 0, "ceil": _FRACTION, "even": 1 << (22 - fmt.mantissa_bits)}[spec.rule]
        exponent = (amax.view(torch.int32) + carry) >> 23
        if spec.rule == "even":
            infinite = exponent == 255
        exponent = exponent - fmt.emax
    if spec.on_inf == "nan":
        nan = nan | infinite
    stored = exponent.clamp(0, 254).to(torch.uint8).masked_fill(nan, 255)
    return x * spread(e8m0_reciprocal(stored), spec.tile, x.shape), [stored]


def _nvfp4(x: Tensor, spec: NVFP4Scaling, share: Share) -> Scaled:
    block_amax = share(tile_amax(x, spec.tile, skip_nan=spec.convention == "te"), spec.tile)
    amax = share(tile_amax(block_amax, (None, None), skip_nan=False), (None, None))
    if spec.convention == "te":
        encode = divide(NVFP4_RANGE, amax, like=amax).clamp(max=FLOAT32_MAX)
        encode = encode.masked_fill((amax == 0) | (encode == 0), 1.0)
        block = cast(block_amax * (encode * (1 / E2M1.max)), E4M3)
        multiplier = (decode(block, E4M3) * encode.reciprocal()).reciprocal().clamp(max=FLOAT32_MAX)
        scaled, second = x * spread(multiplier, spec.tile, x.shape), amax
    else:
        second = divide(amax, NVFP4_RANGE, like=amax)
        sixth = divide(block_amax, E2M1.max, like=block_amax)
        # Zeros stay zeros where the formula gives 0 / 0 or 0 * inf.
        ratio = (sixth / second).masked_fill((sixth == 0) & (second == 0), 0)
        block = cast(ratio.clamp(min=2.0**E4M3.emin), E4M3)
        multiplier = second.reciprocal() / decode(block, E4M3)
        scaled = torch.where(x == 0, x, x * spread(multiplier, spec.tile, x.shape))
    return scaled, [spread(block, (spec.tile[0], 1), x.shape), second]
