"""Single elements: rounding to a format, and back.

Rounding is done here and not by `Tensor.to`, whose overflow depends on the version and the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.formats import E2M1, E4M3, E5M2, E8M0, Format
from bitproof.quant.xla import ieee, on_xla
from bitproof.recipes import RANDOM_BITS

INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32_MAX = torch.finfo(torch.float32).max
FP8_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
_E2M1_VALUES = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise BadInput(f"expected a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in INPUT_DTYPES:
        raise BadInput(f"cannot quantize {x.dtype}: convert it to float32, bfloat16 or float16")


def random_bytes(like: Tensor) -> Tensor:
    """For stochastic rounding, from torch's default generator for the device."""
    if not like.is_cpu:
        return torch.randint(2**RANDOM_BITS, like.shape, device=like.device, dtype=torch.uint8)
    words = like.new_empty(-(-like.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)[: like.numel()].view(like.shape)  # a quarter of the draws


@ieee
def rounded(x: Tensor, fmt: Format, noise: Tensor | None) -> Tensor:
    """The code of each float32: the nearest, or with `random_bytes` one of its neighbours."""
    size = x.abs().clamp_(max=fmt.max).nan_to_num_(nan=fmt.max)
    # Within one binade, and among the subnormals, codes count equal steps up from a base.
    exponent = (size.view(torch.int32) >> 23).clamp_(min=fmt.emin + 127)
    steps = size.mul_(((254 + fmt.mantissa_bits - exponent) << 23).view(torch.float32))
    if noise is None:
        steps.round_()
    else:
        steps.add_(noise.float() / 2**RANDOM_BITS).floor_()
    base = exponent.sub_(fmt.emin + 127) << fmt.mantissa_bits
    codes = base.add_(steps.int()).to(torch.uint8)
    codes |= x.signbit().to(torch.uint8) << (fmt.bits - 1)
    return codes.masked_fill_(x.isnan(), 0x7 if fmt.nan_code is None else fmt.nan_code)


@ieee
def decode(codes: Tensor, fmt: Format) -> Tensor:
    """The float32 value of each code."""
    if fmt == E8M0:
        # Code 0 is the subnormal 2^-127 and code 255 is NaN: a bare shift gets both wrong.
        bits = (codes.int() << 23).clamp_(min=1 << 22)
        return bits.view(torch.float32).masked_fill(codes == 255, torch.nan)
    if fmt == E2M1:
        return torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
    if on_xla(codes):  # torch-xla can reinterpret bytes as float8 only on the host
        return decode(torch.arange(256).byte(), fmt).to(codes.device)[codes.int()]
    return codes.view(FP8_DTYPES[fmt]).float()


def every_byte(like: Tensor) -> Tensor:
    return torch.arange(256, device=like.device).byte()


def e8m0_reciprocal(codes: Tensor) -> Tensor:
    """2^(127 - code), and NaN for 255: in uint8, 254 - 255 wraps to 255."""
    return decode(254 - codes, E8M0)


def pack(codes: Tensor, fmt: Format) -> Tensor:
    """4-bit codes go two to a byte, the even column in the low nibble. Others are unchanged."""
    if fmt.bits == 8:
        return codes
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(packed: Tensor, fmt: Format, columns: int) -> Tensor:
    if fmt.bits == 8:
        return packed
    return torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)[..., :columns]
