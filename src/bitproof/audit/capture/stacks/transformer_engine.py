"""Transformer Engine: its extension's GEMMs and casts, its quantized tensors, and its FusedAdam.

The layouts of MXFP8 and NVFP4 scales follow the library's source, and no kernel has confirmed them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import matrices, sampling
from bitproof.audit.capture.gemms import ExtensionGemm
from bitproof.audit.capture.matrices import Matrix, Unreadable
from bitproof.audit.capture.stacks import Split, is_a, peers_of, recognised
from bitproof.formats import E2M1, E4M3

PACKAGE = "transformer_engine"
# The GEMMs of a call, or the tensors that it quantizes. Each comes with the function that takes its
# result from what the call returns.
Work = Iterator[tuple[ExtensionGemm | Tensor, Callable[[Any], Any]]]
_TILE = 128


def is_layer(module: object) -> bool:
    return is_a(module, PACKAGE, "Linear", "LayerNormLinear")


def split_of(module: Any) -> Split | None:
    if not is_layer(module) or module.parallel_mode is None or module.tp_size == 1:
        return None
    return module.tp_group and Split(module.parallel_mode, peers_of(module.tp_group))


def is_quantized(tensor: object) -> bool:
    return is_a(tensor, PACKAGE, "QuantizedTensorStorage")


def matrix_of(tensor: Any, *, columnwise: bool = False) -> Matrix:
    """The copy that a GEMM reads: the tensor as [rows, last dimension], or its transpose."""
    if not is_quantized(tensor):
        if (values := sampling.plain(tensor)) is None:
            raise Unreadable(f"it multiplies a {type(tensor).__name__}")
        values = values.flatten(0, -2)
        return matrices.of_tensor(values.t() if columnwise else values)
    with recognised(PACKAGE):
        if is_a(tensor, PACKAGE, "Float8TensorStorage"):
            return _per_tensor(tensor, columnwise)
        for kind, read in _BLOCKED.items():
            if is_a(tensor, PACKAGE, kind):
                side = "columnwise" if columnwise else "rowwise"
                codes, scales = (getattr(tensor, f"_{side}_{n}") for n in ("data", "scale_inv"))
                if codes is None:
                    raise Unreadable(f"it has no {side} copy")
                return read(tensor, codes, scales, columnwise)
    raise Unreadable(f"it multiplies a {type(tensor).__name__}")


def _codes(tensor: Any, codes: Tensor) -> Matrix:
    return Matrix(codes, "e5m2" if "E5M2" in tensor._fp8_dtype.name else "e4m3", codes.shape[1])


def _per_tensor(tensor: Any, columnwise: bool) -> Matrix:
    """Blackwell's GEMMs need no transpose, so none is stored there."""
    turned = None if tensor._transpose_invalid else tensor._transpose
    if turned is not None and (columnwise or tensor._data is None):
        codes = turned.flatten(1) if columnwise else turned.flatten(1).t()
    else:
        codes = tensor._data.flatten(0, -2)
        codes = codes.t() if columnwise else codes
    return replace(_codes(tensor, codes), scale=tensor._scale_inv.flatten())


def _blockwise(tensor: Any, codes: Tensor, scales: Tensor, columnwise: bool) -> Matrix:
    matrix = _codes(tensor, codes.flatten(1) if columnwise else codes.flatten(0, -2))
    is_square = tensor._is_2D_scaled
    blocks = (scales if is_square else scales.t())[:, : -(-matrix.depth // _TILE)]
    return replace(matrix, blocks=blocks, block=(_TILE, "fp32"), down=_TILE if is_square else 1)


def _mxfp8(tensor: Any, codes: Tensor, scales: Tensor, columnwise: bool) -> Matrix:
    """Its columnwise copy is stored as the rowwise one is."""
    codes = codes.flatten(0, -2)
    matrix = _codes(tensor, codes.t() if columnwise else codes)
    scales = scales.t() if columnwise and not tensor._with_gemm_swizzled_scales else scales
    return _with_blocks(tensor, matrix, scales.view(torch.float8_e8m0fnu), 32)


def _nvfp4(tensor: Any, codes: Tensor, scales: Tensor, columnwise: bool) -> Matrix:
    if "E4M3" not in tensor._scale_dtype.name:
        raise Unreadable("its block scales are not E4M3")
    codes = codes.flatten(1) if columnwise else codes.flatten(0, -2)
    matrix = Matrix(codes, "e2m1", 2 * codes.shape[1])
    matrix = _with_blocks(tensor, matrix, scales.view(torch.float8_e4m3fn), 16)
    amax = tensor._amax_columnwise if columnwise else tensor._amax_rowwise
    top = E2M1.max * (getattr(tensor, "_nvfp4_e4m3_max", 0) or E4M3.max)
    return replace(matrix, scale=None if amax is None else amax.flatten().double() / top)


def _with_blocks(tensor: Any, matrix: Matrix, scales: Tensor, width: int) -> Matrix:
    swizzled = tensor._with_gemm_swizzled_scales
    unpadded = scales if swizzled else scales[: len(matrix), : -(-matrix.depth // width)]
    return matrices.with_scale(matrix, unpadded, blocked=True, swizzled=swizzled)


_BLOCKED = {
    "Float8BlockwiseQTensorStorage": _blockwise,
    "MXFP8TensorStorage": _mxfp8,
    "NVFP4TensorStorage": _nvfp4,
}


def decoded(tensor: Any) -> tuple[Tensor, str] | None:
    """The float32 values of a parameter that is stored as codes, and the format of those."""
    try:
        matrix = matrix_of(tensor)
    except Unreadable:
        return None
    values = torch.empty(len(matrix), matrix.depth, dtype=torch.float32, device=matrix.device)
    for rows in sampling.chunks(*values.shape):
        values[rows] = matrix.decoded(rows)
    return values.view(tensor.shape), matrix.element


def _single(*args: Any, alpha: float = 1, beta: float | None = None, **overlap: Any) -> Work:
    a, turn_a, b, turn_b, out, _, _, bias, _, gelu, _, grad, _, _, accumulate, promoted = args
    if gelu:
        raise Unreadable("it ends in a GELU")
    if overlap.get("comm_overlap") is not None and not overlap.get("bulk_overlap"):
        raise Unreadable("it overlaps a collective on its own operand or result")
    gemm = ExtensionGemm(
        "generic_gemm",
        matrix_of(b, columnwise=turn_b),
        matrix_of(a, columnwise=not turn_a),
        out,
        bias=None if grad else bias,
        beta=(1 if beta is None else beta) if accumulate else 0,
        alpha=alpha,
        fast=not promoted,
    )
    yield gemm, lambda returned: returned[0]


def _grouped(*args: Any) -> Work:
    a, turn_a, b, turn_b, out, _, sizes, bias, _, single, gelu, grad, _, _, adds, promoted, _ = args
    if any(own.numel() for own in gelu):
        raise Unreadable("it ends in a GELU")
    outs = out[0].flatten(0, -2).split(list(sizes)) if single else out
    for group, (right, left, own) in enumerate(zip(a, b, outs, strict=True)):
        gemm = ExtensionGemm(
            "grouped_gemm",
            matrix_of(left, columnwise=turn_b),
            matrix_of(right, columnwise=not turn_a),
            own,
            bias=None if grad or not bias[group].numel() else bias[group],
            beta=int(adds),
            fast=not promoted,
            group=group,
        )
        yield gemm, lambda _, own=own: own  # type: ignore[misc]


def _wgrad(x: Tensor, dy: Tensor, out: Tensor) -> Work:
    """apex's kernel, which Megatron's own layers use."""
    left, right = (matrix_of(side, columnwise=True) for side in (dy, x))
    yield ExtensionGemm("wgrad_gemm_accum", left, right, out, beta=1), lambda _: out


def _quantize(x: Any, quantizer: Any, out: Any = None, noop: Any = None) -> Work:
    if noop is None:  # otherwise the kernel may leave `out` as it was
        yield x, lambda returned: returned


def _split_quantize(x: Tensor, sizes: Any, *args: Any, **kwargs: Any) -> Work:
    for group, part in enumerate(x.split(list(sizes))):
        yield part, itemgetter(group)


def _bgrad_quantize(dy: Tensor, quantizer: Any) -> Work:
    yield dy, itemgetter(1)


def copies_of(tensor: Any) -> Iterator[tuple[bool, Matrix]]:
    """Those that are roundings of the quantized tensor itself, and whether each is columnwise."""
    for columnwise in (False, True) if is_quantized(tensor) else ():
        if not (columnwise and is_a(tensor, PACKAGE, "NVFP4TensorStorage")):  # it may be rotated
            with suppress(Unreadable):
                yield columnwise, matrix_of(tensor, columnwise=columnwise)


# By module, and by the name of the function. Callers look each up anew at every call.
KERNELS: dict[str, dict[str, Any]] = {
    "transformer_engine_torch": {
        "generic_gemm": _single,
        "te_general_grouped_gemm": _grouped,
        "quantize": _quantize,
        "split_quantize": _split_quantize,
        "bgrad_quantize": _bgrad_quantize,
    },
    "fused_weight_gradient_mlp_cuda": {
        "wgrad_gemm_accum_fp32": _wgrad,
        "wgrad_gemm_accum_fp16": _wgrad,
    },
}


def is_adam(optimizer: object) -> bool:
    return is_a(optimizer, PACKAGE, "FusedAdam")


def state_of(optimizer: Any, tensor: Tensor, name: str) -> tuple[Tensor, Tensor | None] | None:
    """This rank's part of one of FusedAdam's tensors, and the scale that decodes it, if any."""
    stored = optimizer.state.get(tensor, {}).get(name)
    if stored is not None and stored.dtype == torch.int16:  # the low half of a float32 master
        high = sampling.local(tensor)
        assert high is not None
        return ((high.view(torch.int16).int() << 16) + stored).view(torch.float32), None
    if (values := sampling.local(stored)) is None:
        return None
    with recognised(PACKAGE):
        return values, optimizer._scales[tensor][name] if values.dtype == torch.float16 else None
