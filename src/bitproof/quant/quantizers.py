"""The quantizers: from amax to scales. Each operation is one in float32, unless it says not."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bitproof.formats import E2M1, E4M3, Format, element_format
from bitproof.quant.elements import (
    FLOAT32_MAX,
    check_input,
    decode,
    e8m0_reciprocal,
    every_byte,
    random_bytes,
)
from bitproof.quant.passes import passes_for
from bitproof.quant.tensor import NVFP4_RANGE
from bitproof.quant.tiles import as_matrix, spread
from bitproof.quant.xla import ieee
from bitproof.recipes import (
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
_INFINITY = 0x7F800000
_WHOLE = (None, None)
Scaled = tuple[Tensor, list[Tensor]]  # the multiplier of each tile, and the scales that are stored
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
    passes = passes_for(x, spec.tile)
    matrix = passes.operand(x, columnwise, columnwise and rotates(spec))
    torchao = getattr(spec, "convention", None) == "torchao"
    if isinstance(spec, DelayedScaling):
        multiplier = _one(x) if scale is None else scale.reshape(1, 1)
        scales = [multiplier.reciprocal()]
    else:
        skip_nan = not (torchao or isinstance(spec, MXScaling))
        amax = share(passes.tile_amax(matrix, spec.tile, skip_nan=skip_nan), spec.tile)
        match spec:
            case FloatScaling():
                multiplier, scales = _float(amax, spec, x.dtype)
            case MXScaling():
                multiplier, scales = _mx(amax, spec)
            case NVFP4Scaling():
                multiplier, scales = _nvfp4(amax, spec, matrix.shape, share)
    noise = random_bytes(matrix) if is_stochastic(spec) else None
    keep_zeros = torchao and isinstance(spec, NVFP4Scaling)
    codes = passes.encode(matrix, multiplier, spec.tile, spec.format, noise, keep_zeros=keep_zeros)
    return [tensor.contiguous() for tensor in (codes, *scales)]


@ieee
def cast(x: Tensor, fmt: Format | str, *, stochastic: bool = False) -> Tensor:
    """One uint8 code per element: the nearest value with ties to even, or a random neighbour.

    Overflow and infinity saturate, and a zero keeps its sign. E2M1 has no NaN, and gives +6.
    Random bits come from torch's default generator for the device.
    """
    check_input(x)
    passes, fmt = passes_for(x), element_format(fmt)
    matrix = passes.operand(as_matrix(x.detach()), False, False)
    noise = random_bytes(matrix) if stochastic else None
    return passes.encode(matrix, _one(x), _WHOLE, fmt, noise, packed=False).reshape(x.shape)


@ieee
def hadamard(x: Tensor) -> Tensor:
    """NVFP4's transform of each run of 16 along a row, as bf16."""
    return passes_for(x).operand(x.t(), True, True).bfloat16()


@ieee
def amax_of(x: Tensor) -> Tensor:
    """The float32 amax that delayed scaling records. It skips NaN."""
    passes = passes_for(x)
    matrix = passes.operand(as_matrix(x.detach()), False, False)
    return passes.tile_amax(matrix, _WHOLE, skip_nan=True).reshape(())


def _one(like: Tensor) -> Tensor:
    return like.new_ones(1, 1, dtype=torch.float32)


def _float(amax: Tensor, spec: FloatScaling, dtype: torch.dtype) -> Scaled:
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
    return scale, [stored]


def _mx(amax: Tensor, spec: MXScaling) -> Scaled:
    """In integer arithmetic on the bits. There are many blocks, and torch's masks are slow."""
    fmt, bits = spec.format, amax.view(torch.int32) & 0x7FFFFFFF
    if spec.rule == "rceil":
        exponent = (amax * (1 / fmt.max)).view(torch.int32).clamp_(0, _INFINITY)
        # Up to the subnormal 2^-127, whose bits are 1 << 22, the smallest scale is enough.
        above = (exponent - (1 << 22)).clamp_(0, 1)
        exponent = (exponent.add_(_FRACTION) >> 23).mul_(above)
        infinite = _INFINITY
    else:
        carry = {"floor": 0, "ceil": _FRACTION, "even": 1 << (22 - fmt.mantissa_bits)}[spec.rule]
        exponent = (bits.clamp(max=_INFINITY).add_(carry) >> 23).sub_(fmt.emax)
        infinite = _INFINITY - carry if spec.rule == "even" else _INFINITY
    last_finite = infinite - 1 if spec.on_inf == "nan" else _INFINITY
    nan = bits.sub_(last_finite).clamp_(0, 1).mul_(255)
    stored = exponent.clamp_(0, 254).bitwise_or_(nan).to(torch.uint8)
    return passes_for(stored).look_up(e8m0_reciprocal(every_byte(stored)), stored), [stored]


def _nvfp4(block_amax: Tensor, spec: NVFP4Scaling, shape: Sequence[int], share: Share) -> Scaled:
    passes, decoded = passes_for(block_amax), decode(every_byte(block_amax), E4M3)
    amax = share(passes.tile_amax(block_amax, _WHOLE, skip_nan=False), _WHOLE)
    if spec.convention == "te":
        encode = divide(NVFP4_RANGE, amax, like=amax).clamp(max=FLOAT32_MAX)
        encode = encode.masked_fill((amax == 0) | (encode == 0), 1.0)
        block = passes.encode(block_amax, encode * (1 / E2M1.max), _WHOLE, E4M3)
        multipliers = (decoded * encode.reciprocal()).reciprocal().clamp(max=FLOAT32_MAX)
        second = amax
    else:
        second = divide(amax, NVFP4_RANGE, like=amax)
        sixth = divide(block_amax, E2M1.max, like=block_amax)
        # Zeros stay zeros where the formula gives 0 / 0 or 0 * inf.
        ratio = (sixth / second).masked_fill((sixth == 0) & (second == 0), 0)
        block = cast(ratio.clamp(min=2.0**E4M3.emin), E4M3)
        multipliers = second.reciprocal() / decoded
    stored = spread(block, (spec.tile[0], 1), shape)
    return passes.look_up(multipliers.flatten(), block), [stored, second]
