"""`quantize` and `gemm`.

To torch.compile each is one opaque operator. The compiler can then neither fuse away a rounding
nor reorder a sum, so compiled and eager code give the same bits.
"""

from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from bitproof.errors import BadInput
from bitproof.quant import native
from bitproof.quant.elements import check_devices, check_input
from bitproof.quant.forking import NO_FORK
from bitproof.quant.matmul import emulate
from bitproof.quant.quantizers import quantize_matrix
from bitproof.quant.tensor import Quantized, layout
from bitproof.quant.tiles import as_matrix
from bitproof.quant.xla import on_xla
from bitproof.recipes import DelayedScaling, Recipe, Spec, as_spec, rotates, spec_from_key


def quantize(
    x: Tensor,
    spec: Spec | Recipe | str,
    *,
    columnwise: bool = False,
    scale: Tensor | float | None = None,
) -> Quantized:
    """Quantize x, with blocks along its last dimension.

    The columnwise copy is the same procedure on the transpose of x seen as [M, K], and has shape
    [K, M]; under the Hadamard transform M is padded to a multiple of 16. `scale` is the multiplier
    in force under delayed scaling, 1 by default. No gradient flows through the result.
    """
    check_input(x)
    spec = as_spec(spec)
    if scale is not None:
        if not isinstance(spec, DelayedScaling):
            raise BadInput("only delayed scaling takes a scale: other specs compute their own")
        scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device).detach()
        if scale.numel() != 1:
            raise BadInput(f"delayed scaling takes one scale, not shape {tuple(scale.shape)}")
    matrix = as_matrix(x.detach())
    _before_operator()
    if on_xla(x):  # inside an operator, torch-xla can run no in-place operation
        codes, *scales = quantize_matrix(matrix, spec, columnwise, scale)
    else:
        codes, *scales = _quantize(matrix, spec.key, columnwise, scale)
    shape = _stored_shape(matrix, spec, columnwise) if columnwise else tuple(x.shape)
    if len(shape) != 2:
        codes = codes.reshape((*shape[:-1], codes.shape[1]) if shape else ())
    return Quantized(codes, dict(zip(spec.scale_names, scales, strict=True)), spec, shape)


def gemm(
    left: Quantized,
    right: Quantized,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """left @ right^T + bias as [M, N], accumulated in float32 and rounded once to `dtype`."""
    depth = left.matrix_shape[1]
    if depth != right.matrix_shape[1]:
        raise BadInput(f"cannot multiply {left.shape} by the transpose of {right.shape}")
    if type(left.spec) is not type(right.spec) or left.spec.tile[1] != right.spec.tile[1]:
        raise BadInput(f"the operands' blocks do not line up: {left.spec} and {right.spec}")
    _before_operator()
    if on_xla(left):
        return emulate(left, right, bias, dtype)
    operands = flatten(left), left.spec.key, flatten(right), right.spec.key
    return _gemm(*operands, depth, bias, dtype)


def flatten(q: Quantized) -> list[Tensor]:
    """The codes and scales of q as a list, since operators and autograd take only tensors."""
    return [as_matrix(q.codes), *(q.scales[scale.name] for scale in q.named_scales())]


def unflatten(tensors: list[Tensor], spec: Spec, columns: int) -> Quantized:
    """The inverse of `flatten`. Packed codes do not tell the number of columns, so it is given."""
    codes, *scales = tensors
    named = dict(zip(spec.scale_names, scales, strict=True))
    return Quantized(codes, named, spec, (codes.shape[0], columns))


def _stored_shape(matrix: Tensor, spec: Spec, columnwise: bool) -> tuple[int, int]:
    """The shape of the quantized copy. The Hadamard transform pads it to a multiple of 16."""
    rows, columns = matrix.shape
    if not columnwise:
        return rows, columns
    return columns, (rows + 15) // 16 * 16 if rotates(spec) else rows


def _before_operator() -> None:
    if not torch.compiler.is_compiling():
        _import_dynamo()


@cache
def _import_dynamo() -> None:
    """torch imports this in the first call of any custom operator, and takes seconds to do so."""
    with NO_FORK:
        import_module("torch._dynamo")


@torch.library.custom_op("bitproof::quantize", mutates_args=())
def _quantize(x: Tensor, key: str, columnwise: bool, scale: Tensor | None) -> list[Tensor]:
    return quantize_matrix(x, spec_from_key(key), columnwise, scale)


@_quantize.register_fake
def _(x: Tensor, key: str, columnwise: bool, scale: Tensor | None) -> list[Tensor]:
    spec = spec_from_key(key)
    parts = layout(spec, _stored_shape(x, spec, columnwise))
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in parts]


@torch.library.custom_op("bitproof::gemm", mutates_args=())
def _gemm(
    left: list[Tensor],
    left_key: str,
    right: list[Tensor],
    right_key: str,
    depth: int,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    a = unflatten(left, spec_from_key(left_key), depth)
    b = unflatten(right, spec_from_key(right_key), depth)
    a.check()
    b.check()
    check_devices(left=a.codes, right=b.codes, bias=bias)
    if native.supports(a.spec, b.spec, a.codes.device):
        return native.gemm(a, b, bias, dtype)
    return emulate(a, b, bias, dtype)


@_gemm.register_fake
def _(
    left: list[Tensor],
    left_key: str,
    right: list[Tensor],
    right_key: str,
    depth: int,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    # One tensor on `meta` is enough to get here, and the result's memory is never written.
    check_devices(left=left[0], right=right[0], bias=bias)
    for codes, *scales in (left, right):
        for scale in scales:
            check_devices(codes=codes, scale=scale)
    return left[0].new_empty(left[0].shape[0], right[0].shape[0], dtype=dtype)
