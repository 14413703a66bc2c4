"""Single elements: rounding to a format, and back.

Rounding is done here and not by `Tensor.to`, whose overflow depends on the version and the device.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.formats import E4M3, E5M2, E8M0, Format
from bitproof.quant.xla import ieee, on_xla
from bitproof.recipes import RANDOM_BITS

INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32_MAX = torch.finfo(torch.float32).max
FP8_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


def check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise BadInput(f"expected a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in INPUT_DTYPES:
        raise BadInput(f"cannot quantize {x.dtype}: convert it to float32, bfloat16 or float16")


def check_devices(**tensors: Tensor | None) -> None:
    """Refuse operands on different devices, with the type of error that torch raises for them."""
    devices = [tensor.device for tensor in tensors.values() if tensor is not None]
    if any(device != devices[0] for device in devices[1:]):
        places = (f"{name} is on {x.device}" for name, x in tensors.items() if x is not None)
        raise RuntimeError(f"expected all tensors on the same device, but {', '.join(places)}")


def random_bytes(like: Tensor) -> Tensor:
    """One random byte per element for stochastic rounding, from the device's default generator."""
    if not like.is_cpu:
        return torch.randint(2**RANDOM_BITS, like.shape, device=like.device, dtype=torch.uint8)
    # On a CPU it is faster to draw 64 bits at a time, and to split them into bytes.
    words = like.new_empty(-(-like.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)[: like.numel()].view(like.shape)


def largest_code(fmt: Format) -> int:
    """The code of `fmt.max`. Any greater code without a sign is infinity or NaN."""
    steps = int(fmt.max * 2.0 ** (fmt.mantissa_bits - fmt.emax))
    return ((fmt.emax - fmt.emin) << fmt.mantissa_bits) + steps


def code_for_nan(fmt: Format) -> int:
    """What a NaN is rounded to. A format that has no NaN gives its largest positive value."""
    return largest_code(fmt) if fmt.nan_code is None else fmt.nan_code


@ieee
def rounded(x: Tensor, fmt: Format, noise: Tensor | None) -> Tensor:
    """The code nearest to each float32. With `noise` from `random_bytes`, a random neighbour."""
    size = x.abs().clamp_(max=fmt.max).nan_to_num_(nan=fmt.max)
    # Values are evenly spaced between two powers of two, and so are the subnormals. A code is
    # therefore a base that depends on the exponent, plus the magnitude counted in such steps.
    exponent = (size.view(torch.int32) >> 23).clamp_(min=fmt.emin + 127)
    steps = size.mul_(((254 + fmt.mantissa_bits - exponent) << 23).view(torch.float32))
    if noise is None:
        steps.round_()
    else:
        steps.add_(noise.float() / 2**RANDOM_BITS).floor_()
    base = exponent.sub_(fmt.emin + 127) << fmt.mantissa_bits
    codes = base.add_(steps.int()).to(torch.uint8)
    codes |= x.signbit().to(torch.uint8) << (fmt.bits - 1)
    return codes.masked_fill_(x.isnan(), code_for_nan(fmt))


@ieee
def decode(codes: Tensor, fmt: Format) -> Tensor:
    """The float32 value of each code."""
    if fmt == E8M0:
        # Code 0 is the subnormal 2^-127 and code 255 is NaN: a bare shift gets both wrong.
        bits = (codes.int() << 23).clamp_(min=1 << 22)
        return bits.view(torch.float32).masked_fill(codes == 255, torch.nan)
    # torch-xla can reinterpret bytes as float8 only on the host.
    if fmt in FP8_DTYPES and not on_xla(codes):
        return codes.view(FP8_DTYPES[fmt]).float()
    return torch.tensor(code_values(fmt), dtype=torch.float32, device=codes.device)[codes.int()]


def code_values(fmt: Format) -> list[float]:
    """The value of every code of an element format, computed from the format's fields."""
    steps_per_binade = 2**fmt.mantissa_bits
    last_finite = largest_code(fmt)
    sizes = []
    for code in range(2 ** (fmt.bits - 1)):
        exponent = code // steps_per_binade
        mantissa = code % steps_per_binade
        if code > last_finite:
            sizes.append(math.nan if mantissa else math.inf)
        else:
            steps = mantissa + steps_per_binade if exponent else mantissa
            sizes.append(steps * 2.0 ** (fmt.emin + max(exponent - 1, 0) - fmt.mantissa_bits))
    return sizes + [-size for size in sizes]


def every_byte(like: Tensor) -> Tensor:
    """The codes 0 to 255, from which to build a look-up table."""
    return torch.arange(256, device=like.device).byte()


def e8m0_reciprocal(codes: Tensor) -> Tensor:
    """2^(127 - code), and NaN for 255: in uint8, 254 - 255 wraps to 255."""
    return decode(254 - codes, E8M0)


def pack(codes: Tensor, fmt: Format) -> Tensor:
    """Put `fmt.codes_per_byte` neighbours of a row into each byte, the first in the low bits."""
    per_byte = fmt.codes_per_byte
    if per_byte == 1:
        return codes
    codes = F.pad(codes, (0, -codes.shape[-1] % per_byte))
    packed = codes[..., ::per_byte]
    for slot in range(1, per_byte):
        packed = packed | (codes[..., slot::per_byte] << slot * fmt.bits)
    return packed


def unpack(packed: Tensor, fmt: Format, columns: int) -> Tensor:
    """The inverse of `pack`, for rows of `columns` codes."""
    if fmt.codes_per_byte == 1:
        return packed
    mask = 2**fmt.bits - 1
    slots = [(packed >> slot * fmt.bits) & mask for slot in range(fmt.codes_per_byte)]
    return torch.stack(slots, dim=-1).flatten(-2)[..., :columns]
