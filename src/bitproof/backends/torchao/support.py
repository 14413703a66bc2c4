"""What torchao offers: which specs, at which shapes."""

from dataclasses import replace

import torch
import torchao
from packaging.version import Version
from torch import Tensor

from bitproof.backends.protocol import Unsupported
from bitproof.devices import compute_capability, simulated_gpu
from bitproof.formats import E4M3
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec

PER_TENSOR, PER_ROW = (None, None), (1, None)
_EPSILON = 1e-12  # the floor that torchao.float8 puts on an amax
_BLOCK_TILES = ((1, 128), (128, 128))
_ADA, _HOPPER, _BLACKWELL = (8, 9), (9, 0), (10, 0)
_VERSION = Version(torchao.__version__).release


def define(spec: Spec, device: torch.device) -> Spec:
    match spec:
        case FloatScaling() if spec.tile in (PER_TENSOR, PER_ROW):
            return replace(spec, convention="torchao", epsilon=_EPSILON)
        case FloatScaling():
            _check_block_scaling(spec, device)
            # Unlike torchao.float8, these kernels store the scale that decodes.
            return FloatScaling(tile=spec.tile, epsilon=_EPSILON)
        case MXScaling():
            return replace(spec, on_inf="saturate")
        case NVFP4Scaling() if _VERSION < (0, 17):
            raise Unsupported(
                "before 0.17, torchao divides by NVFP4's scales where later versions multiply. "
                "That is as valid, but it rounds differently and no spec describes it"
            )
        case NVFP4Scaling():
            # It divides by Python numbers, which CUDA does through their reciprocals.
            on_gpu = device.type == "cuda" or simulated_gpu(device) is not None
            return NVFP4Scaling(convention="torchao", reciprocal=on_gpu)
    raise Unsupported("torchao has no delayed scaling")


def _check_block_scaling(spec: FloatScaling, device: torch.device) -> None:
    if not (is_native(spec, device) and runs_gpu_kernels(device)):
        raise Unsupported("torchao's block scaling is Triton kernels, and needs a real Hopper GPU")
    if _VERSION < (0, 18):
        raise Unsupported("this adapter drives torchao's block scaling from 0.18 on")
    if spec.tile not in _BLOCK_TILES or spec.format != E4M3:
        raise Unsupported("torchao's block scaling has only E4M3, in tiles of 1x128 or 128x128")


def is_block(spec: Spec) -> bool:
    return isinstance(spec, FloatScaling) and spec.tile[1] is not None


def is_native(spec: Spec, device: torch.device) -> bool:
    capability = compute_capability(device) or (0, 0)
    if isinstance(spec, MXScaling):
        return capability >= _BLACKWELL and spec.format == E4M3
    if is_block(spec):
        return capability[0] == _HOPPER[0]
    return isinstance(spec, FloatScaling) and capability >= _ADA


def runs_gpu_kernels(device: torch.device) -> bool:
    """Whether torchao's own Triton and CUDA kernels can run. A simulated GPU has none."""
    return device.type == "cuda"


def check_columns(*sizes: int) -> None:
    """For a GEMM on tensor cores. torchao can pad the length of a sum, but nothing else."""
    if any(size % 16 for size in sizes):
        raise Unsupported("on tensor cores, torchao takes features only in multiples of 16")


def as_bfloat16(x: Tensor, what: str) -> Tensor:
    """An operand of a prototype that trains only in bf16, cast as autocast would cast it."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype != torch.bfloat16:
        raise Unsupported(f"on tensor cores, torchao's {what} trains only in bfloat16")
    return x


def check_gathers(spec: Spec) -> None:
    if spec.tile != PER_TENSOR:
        raise Unsupported("torchao gathers in low precision only under one scale for the tensor")


def check_blocks(x: Tensor, block: int) -> None:
    if x.dtype == torch.float16:
        raise Unsupported("torchao's MXFP8 and NVFP4 take no float16")
    if x.shape[-1] % block:
        raise Unsupported(f"torchao takes only whole blocks of {block}")
