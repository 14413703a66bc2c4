"""Faults in scales: choosing them, applying them, and laying them out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bitproof.backends.runtime import Runtime
from bitproof.faults import planted
from bitproof.formats import E8M0
from bitproof.quant import Quantized, cast
from bitproof.quant.elements import decode
from bitproof.quant.plain import tile_amax
from bitproof.quant.tiles import as_matrix
from bitproof.recipes import DelayedScaling, FloatScaling, MXScaling, NVFP4Scaling, Spec

TE = "NVIDIA/TransformerEngine"
DELAYED = "--recipe delayed"
CURRENT = "--recipe current"
MX = "--recipe mxfp8"


class _Corrupted(Runtime):
    """Quantizes correctly. If the spec is a `kind`, `corrupt` then changes the result in place."""

    kind: type

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        q = super().quantize(x, spec, columnwise)
        if isinstance(spec, self.kind) and x.numel():
            self.corrupt(q, as_matrix(x).t() if columnwise else as_matrix(x))
        return q

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        raise NotImplementedError


def _recode(q: Quantized, scaled: Tensor) -> None:
    """Replace the codes with the cast of values that are already scaled."""
    q.codes.copy_(cast(scaled, q.spec.format).reshape(q.codes.shape))


def _amax(q: Quantized, x: Tensor) -> Tensor:
    return tile_amax(x.float(), q.spec.tile, skip_nan=True)


@planted("numerics", CURRENT, id="F01", source=f"{TE}#534", says="scale_inv of block")
class SignedAmax(Runtime):
    """The amax is the signed maximum, so large negative values are clipped."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        if x.numel():
            x = x.clamp(min=-x.nan_to_num(0, torch.inf).max().abs())
        return super().quantize(x, spec, columnwise)


@planted("numerics", CURRENT, id="F02", source=f"{TE}#786", says=r"got 0 \(0x00000000")
class InfiniteScale(_Corrupted):
    """When the whole tensor is tiny the scale overflows, and the infinity is used."""

    kind = FloatScaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        if "scale_inv" in q.scales and (q.scales["scale_inv"] <= 2.0**-128).all():
            q.scales["scale_inv"].zero_()
            _recode(q, x.float() * torch.inf)


@planted("numerics", MX, id="F03", source=f"{TE}#3262", says="values: .* differ")
class ScaleByBareShift(Runtime):
    """An E8M0 scale is decoded by a shift, which is wrong for its lowest code and for NaN."""

    def dequantize(self, q: Quantized) -> Tensor:
        if not isinstance(q.spec, MXScaling):
            return super().dequantize(q)
        return q.values() * q.spread((q.scales["scale_e8m0"].int() << 23).view(torch.float32))


@planted("numerics", MX, id="F04", source=f"{TE}#2647", says=r"expected 0x00 \(5.8\S+, got 0x00")
class ReciprocalOfEndCodes(_Corrupted):
    """The multiplier that encodes an MX block is wrong for the scale codes at either end."""

    kind = MXScaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        codes = q.scales["scale_e8m0"].int()
        multiplier = ((254 - codes) << 23).view(torch.float32).masked_fill(codes == 0, 1)
        _recode(q, x.float() * q.spread(multiplier))


@planted("numerics", MX, id="F05", source=f"{TE}#3550", says=r"block .*: expected 0xFF \(nan")
class SkipsNaN(Runtime):
    """An MX block that holds a NaN gets the scale of its other elements."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        if not isinstance(spec, MXScaling):
            return super().quantize(x, spec, columnwise)
        q = super().quantize(x.masked_fill(x.isnan(), 0), spec, columnwise)
        q.codes.masked_fill_(as_matrix(x).t().isnan() if columnwise else x.isnan(), 0x7F)
        return q


@planted("numerics", CURRENT, id="F06", source="pytorch/ao#904", says="wrong code or scale")
class ProductRoundedToBf16(_Corrupted):
    """A bf16 tensor times its scale is kept in bf16, and so is rounded twice."""

    kind = FloatScaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        if x.dtype == torch.bfloat16:
            _recode(q, (x.double() / q.spread(q.block_factors())).bfloat16())


@planted("numerics", MX, id="F07", source="pytorch/ao#4725", says="scale_e8m0 of block")
class ScaleFromLog2(_Corrupted):
    """The round-up MX scale comes from a float32 log2, which misses a few ulps of excess."""

    kind = MXScaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        if isinstance(q.spec, MXScaling) and q.spec.rule == "rceil":
            stored = q.scales["scale_e8m0"]
            rough = ((_amax(q, x) * (1 / q.spec.format.max)).log2().ceil() + 127).clamp(0, 254)
            stored.copy_(torch.where(stored == 255, stored, rough.byte()))
            _recode(q, x.float() / q.spread(decode(stored, E8M0)))


@planted(
    "numerics", "--recipe nvfp4", id="F08", source="NVIDIA/Model-Optimizer#1397", says="got 0x7F"
)
class NaNScaleOfZeroBlock(_Corrupted):
    """An NVFP4 block of zeros gets NaN as its scale."""

    kind = NVFP4Scaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        empty = tile_amax(q.values(), (1, 16), skip_nan=True) == 0
        q.scales["scale_e4m3"].masked_fill_(empty & (q.scales["scale_e4m3"] == 0), 0x7F)


@planted("numerics", MX, id="F11", source="vllm-project/vllm#38148", says="swizzle: .* got 0xFF")
class UninitialisedPadding(Runtime):
    """The padding of swizzled scales holds whatever the allocator left there."""

    def swizzle(self, scales: Tensor) -> Tensor:
        rows, columns = scales.shape
        padded = scales.new_empty(rows + -rows % 128, columns + -columns % 4)
        padded[:rows, :columns] = scales
        return super().swizzle(padded)


@planted("numerics", "--recipe block", id="F12", source="ROCm/aiter#4506", says="transpose_scales")
class ReshapedScales(Runtime):
    """Scales are reshaped where they should be transposed."""

    def transpose_scales(self, scales: Tensor) -> Tensor:
        return super().transpose_scales(scales.reshape(scales.shape[::-1]).t())


@planted("numerics", DELAYED, says="wrong code or scale")
class IgnoresStrides(Runtime):
    """The quantizer reads every tensor as if it were contiguous."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        as_stored = x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())
        return super().quantize(as_stored, spec, columnwise)


@planted("numerics", DELAYED, says="wrong code or scale")
class IgnoresOffset(Runtime):
    """The quantizer reads a view from the start of its storage, and ignores its offset."""

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        return super().quantize(x.as_strided(x.shape, x.stride(), 0), spec, columnwise)


@planted("numerics", DELAYED, says="first call")
class SharesItsOutputBuffer(Runtime):
    """Codes go to a workspace, where the next call of that shape overwrites them."""

    def __init__(self) -> None:
        self.workspaces: dict[torch.Size, Tensor] = {}

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        q = super().quantize(x, spec, columnwise)
        return replace(q, codes=self.workspaces.setdefault(q.codes.shape, q.codes).copy_(q.codes))


@planted("numerics", DELAYED, says="scale after step 0")
class IgnoresMargin(Runtime):
    """Delayed scaling leaves no headroom, whatever its margin."""

    def delayed(
        self, steps: Iterable[Tensor], spec: DelayedScaling
    ) -> Iterator[tuple[Quantized, Tensor, Tensor]]:
        return super().delayed(steps, replace(spec, margin=0))


@planted("numerics", DELAYED, says="wrong code or scale")
class ThreadsLoseTheLastRows(Runtime):
    """Above a grain size of 2^17 elements, a tensor's rows are split evenly among threads, and the
    rows that are left over get codes of zero.
    """

    def quantize(self, x: Tensor, spec: Spec, columnwise: bool) -> Quantized:
        q = super().quantize(x, spec, columnwise)
        if x.numel() > 2**17:
            threads = torch.get_num_threads()
            q.codes[len(q.codes) // threads * threads :] = 0
        return q


@planted("numerics", "--recipe block", says="wrong code or scale")
class FastPathKeepsNaN(_Corrupted):
    """When both dimensions are multiples of 128, a fast path lets a NaN into the amax. The general
    path skips it.
    """

    kind = FloatScaling

    def corrupt(self, q: Quantized, x: Tensor) -> None:
        if not any(size % 128 for size in x.shape):
            nan = tile_amax(x.float(), q.spec.tile, skip_nan=False).isnan()
            q.scales[q.spec.scale_names[0]].masked_fill_(nan, torch.nan)
