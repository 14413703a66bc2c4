"""Knows torch's GEMM operators, and reads sampled rows of their operands for the judge."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from bitproof import oracle
from bitproof.audit.sampling import ELEMENTS, index, lines, take_rows, unobserved
from bitproof.devices import SIMULATED_GPUS, compute_capability, simulated_gpu
from bitproof.formats import E4M3, E8M0, ELEMENT_FORMATS
from bitproof.judge.gemm import EMULATED, Blocks, Mode, Operand
from bitproof.oracle import Array
from bitproof.oracle.layouts import swizzled_position
from bitproof.quant import native
from bitproof.recipes import Spec, spec_from_key

# For each operator, the names of its two operands and of what it adds.
_ARGUMENTS = {
    "aten::mm": ("self", "mat2", None),
    "aten::bmm": ("self", "mat2", None),
    "aten::addmm": ("mat1", "mat2", "self"),
    "aten::addmm_": ("mat1", "mat2", "self"),
    "aten::baddbmm": ("batch1", "batch2", "self"),
    "aten::baddbmm_": ("batch1", "batch2", "self"),
    "aten::_int_mm": ("self", "mat2", None),
    "aten::_scaled_mm": ("self", "mat2", "bias"),
    "aten::_scaled_mm_v2": ("self", "mat2", "bias"),
    "aten::_grouped_mm": ("self", "mat2", "bias"),
    "aten::_scaled_grouped_mm": ("self", "mat2", "bias"),
    "aten::_scaled_grouped_mm_v2": ("self", "mat2", "bias"),
    "bitproof::gemm": ("left", "right", "bias"),
}
GEMMS = frozenset(_ARGUMENTS)
_BATCHES = 2  # the matrices that are sampled of a batch
_GROUPS = 4  # and of a grouped GEMM
_ALL = slice(None)


class Unreadable(Exception):
    """This GEMM has a form that the audit cannot judge. The text names that form."""


@dataclass
class Part:
    """The sample of one matrix product."""

    shape: tuple[int, int]  # of the whole product
    left: Operand
    right: Operand
    bias: Array | None
    where: tuple[Any, ...] = ()  # the product's place in the operator's result
    got: Array = field(init=False)


class Gemm:
    """One call of a GEMM operator."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        schema = operator._schema
        self.name: str = schema.name.partition("::")[2]
        self.given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        left, right, added = (self.given.get(name) for name in _ARGUMENTS[schema.name])
        self.added: Tensor | None = added
        self.specs: list[Spec] = []
        if self.name == "gemm":
            self.specs = [spec_from_key(self.given[key]) for key in ("left_key", "right_key")]
            self.operands: tuple[Tensor, Tensor] = left[0], right[0]  # type: ignore[index]
            self.elements = tuple(spec.format.name for spec in self.specs)
        else:
            self.operands = left, right.transpose(-1, -2)  # type: ignore[assignment, union-attr]
            self.elements = tuple(ELEMENTS.get(t.dtype, str(t.dtype)) for t in self.operands)

    @property
    def flops(self) -> int:
        a, b = self.operands
        depth = self.given.get("depth", a.shape[-1] * (2 if self.elements[0] == "e2m1" else 1))
        batch = len(a) if a.ndim == b.ndim == 3 else 1
        return 2 * batch * a.shape[-2] * b.shape[-2] * depth

    @property
    def mode(self) -> Mode:
        """The arithmetic that this call asks for, on its device."""
        device = self.operands[0].device
        narrow = self.operands[0].itemsize == 1
        if self.specs and not native.supports(self.specs[0], self.specs[1], device):
            return EMULATED if device.type == "cpu" else Mode("emulated", _gpu(device))
        if device.type == "cpu" and not (narrow and simulated_gpu(device)):
            return EMULATED
        fast = self.given.get("use_fast_accum") or self.given.get("fast")
        return Mode("fast" if fast else "promoted", _gpu(device), reduced_split=not narrow)

    def read_operands(self) -> list[Part]:
        """Call this before the operator runs, since that may add to its input in place."""
        if not set(self.elements) <= {"fp32", "bf16", "fp16", *ELEMENT_FORMATS}:
            raise Unreadable(f"GEMMs on {self.elements[0]}")
        with unobserved():
            if self.specs:
                sides = zip((self.given["left"], self.given["right"]), self.specs, strict=True)
                left, right = (read_quantized(*side, self.given["depth"]) for side in sides)
                return [self._part(left, right, *self.operands, ())]
            return [self._read(*piece) for piece in self._pieces()]

    def read_result(self, parts: list[Part], result: Tensor) -> None:
        if result.itemsize == 1:
            raise Unreadable("GEMMs whose result is FP8")
        with unobserved():
            for part in parts:
                part.got = _crossings(result[part.where]).astype(numpy_dtype(result.dtype))

    def _pieces(self) -> Iterator[tuple[tuple[Any, ...], ...]]:
        """For each sampled product, where it lies in the left operand, the right and the result."""
        a, b = self.operands
        offsets = self.given.get("offs")
        if offsets is None:
            batches = [(int(i),) for i in lines(len(a), _BATCHES)] if a.ndim == 3 else [()]
            yield from ((at, at, at) for at in batches if a.numel() and b.numel())
            return
        spans = [slice(*ends) for ends in pairwise([0, *offsets.tolist()])]
        groups = [group for group, span in enumerate(spans) if span.stop > span.start]
        for group in (groups[i] for i in lines(len(groups), _GROUPS)):
            span = spans[group]
            if a.ndim == b.ndim:  # the groups lie along K, as in wgrad
                yield (_ALL, span), (_ALL, span), (group,)
            elif a.ndim == 2:
                yield (span,), (group,), (span,)
            else:
                yield (group,), (span,), (_ALL, span)

    def _read(self, *places: tuple[Any, ...]) -> Part:
        a, b = (operand[at] for operand, at in zip(self.operands, places, strict=False))
        left, right = (self._operand(side, m, places) for side, m in enumerate((a, b)))
        return self._part(left, right, a, b, places[2])

    def _part(self, left: Operand, right: Operand, a: Tensor, b: Tensor, where: Any) -> Part:
        shape = len(a), len(b)
        bias = None
        if self.added is not None and (beta := self.given.get("beta", 1)):
            if "grouped" in self.name:
                raise Unreadable("grouped GEMMs with a bias")
            whole = self.added.expand(*self.operands[0].shape[:-2], *shape)
            bias = beta * _crossings(whole[where]).astype(np.float64)
        return Part(shape, left, right, bias, where)

    def _operand(self, side: int, matrix: Tensor, places: tuple[Any, ...]) -> Operand:
        element = self.elements[side]
        values = take_rows(matrix)
        if fmt := ELEMENT_FORMATS.get(element):
            depth = values.shape[1] * fmt.codes_per_byte
            values = oracle.decode(oracle.unpack(values, fmt, depth), fmt)
        scales = self.given.get("scale_b" if side else "scale_a")
        if scales is None:
            return Operand(values, element, scale=1 if side else self.given.get("alpha", 1))
        scale, *per_tensor = scales if isinstance(scales, list | tuple) else [scales]
        if "grouped" in self.name:
            scale = self._group_scale(scale, side, places)
        swizzles = self.given.get("swizzle_b" if side else "swizzle_a")
        swizzled = bool(swizzles[0]) if swizzles else compute_capability(scale.device) is not None
        shape = len(matrix), values.shape[1]
        factors, blocks = _read_scale(scale, shape, swizzled=swizzled)
        return Operand(values, element, blocks, per_tensor[0].item() if per_tensor else factors)

    def _group_scale(self, scale: Tensor, side: int, places: tuple[Any, ...]) -> Tensor:
        """The scales of one group's rows."""
        if scale.dtype != torch.float32:
            raise Unreadable("grouped GEMMs with block scales")
        if len(places[side]) == 2:
            return scale.view(-1, len(self.operands[side]))[places[2]]
        return scale[places[side]]


def _read_scale(
    scale: Tensor, shape: tuple[int, int], *, swizzled: bool
) -> tuple[Array | float, Blocks | None]:
    """The sampled rows' own factors, or else their blocks'. The dtype and shape tell which."""
    length, depth = shape
    rows = lines(length)
    if scale.itemsize == 1:
        fmt, width = (E4M3, 16) if scale.dtype == torch.float8_e4m3fn else (E8M0, 32)
        across = -(-depth // width)
        r, c = np.meshgrid(rows, np.arange(across), indexing="ij")
        at = swizzled_position(r, c, across) if swizzled else r * across + c
        codes = scale.view(torch.uint8).flatten()[index(at, scale)].cpu().numpy()
        factors = oracle.decode(codes, fmt).astype(np.float64)
        return 1.0, Blocks(factors, width, "e4m3" if fmt == E4M3 else "e8m0")
    if scale.numel() == 1:
        return scale.item(), None
    across = -(-depth // 128)
    if scale.numel() == length:
        return take_rows(scale.reshape(-1, 1)).astype(np.float64), None
    # Strips of 1x128 are stored block by block, and tiles of 128x128 row by row.
    by_row = scale.t() if scale.ndim == 2 and scale.stride(0) == 1 else scale
    if scale.numel() == length * across:
        factors = take_rows(scale.as_strided((length, across), (1, length)))
    elif scale.ndim == 2 and len(by_row) == -(-length // 128) and by_row.shape[1] >= across:
        factors = take_rows(by_row[:, :across], rows // 128)
    else:
        raise Unreadable(f"GEMMs with scales of shape {tuple(scale.shape)}")
    return 1.0, Blocks(factors.astype(np.float64), 128)


def read_quantized(parts: list[Tensor], spec: Spec, depth: int) -> Operand:
    """The sampled rows of the codes and scales that bitproof's runtime passes around."""
    codes, *scales = parts
    rows = lines(len(codes))
    named = {}
    for scale, stored in zip(spec.scales, scales, strict=True):
        down = scale.tile[0]
        named[scale.name] = take_rows(stored, rows // down if down else np.arange(1))
    shape = len(rows), depth
    if (spec.scales[0].tile[0] or 1) > 1:  # each sampled row now has the scales of its own tile
        spec = replace(spec, tile=(1, spec.tile[1]))  # type: ignore[arg-type]
    return Operand.of(oracle.QuantizedArray(take_rows(codes), named, spec, shape))


def _crossings(matrix: Tensor) -> Array:
    """The elements where the sampled rows and columns cross."""
    rows, columns = (index(lines(length), matrix) for length in matrix.shape)
    return matrix[rows[:, None], columns].float().cpu().numpy()


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def _gpu(device: torch.device) -> str | None:
    """The modelled GPU that has this one's tensor cores. None stands for any of them."""
    capability = compute_capability(device)
    return next((name for name, known in SIMULATED_GPUS.items() if known == capability), None)
