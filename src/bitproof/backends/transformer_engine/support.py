"""What Transformer Engine offers: which specs, on which GPUs, at which shapes."""

from dataclasses import replace

import torch
import transformer_engine.pytorch as te
from torch import Tensor

from bitproof.backends.protocol import Unsupported
from bitproof.formats import E4M3, E5M2
from bitproof.recipes import DelayedScaling, FloatScaling, MXScaling, NVFP4Scaling, Spec, rotates


def define(spec: Spec) -> Spec:
    match spec:
        case DelayedScaling():
            return spec
        case FloatScaling(tile=(None, None)):
            return replace(spec, convention="te", max_scale="float32")
        case FloatScaling(tile=(1 | 128, 128)):
            return replace(spec, convention="te", max_scale="input")
        case MXScaling() if spec.format not in (E4M3, E5M2):
            raise Unsupported("Transformer Engine's MX formats have FP8 elements only")
        case MXScaling(rule="rceil"):
            return replace(spec, on_inf="saturate")
        case MXScaling():
            raise Unsupported("Transformer Engine's only rule for an MX scale is rceil")
        case NVFP4Scaling():
            return replace(spec, convention="te")
    tile = "one scale per row" if spec.tile == (1, None) else f"tiles of {spec.tile}"
    raise Unsupported(f"Transformer Engine has no FP8 recipe with {tile}")


def is_block(spec: Spec) -> bool:
    return spec.tile[1] == 128


def check_gpu(spec: Spec) -> None:
    """Asks Transformer Engine's own probes about the current GPU."""
    if not torch.cuda.is_available():
        raise Unsupported("Transformer Engine runs only on NVIDIA GPUs, and none is visible")
    if isinstance(spec, NVFP4Scaling):
        probe = te.is_nvfp4_available
    elif isinstance(spec, MXScaling):
        probe = te.is_mxfp8_available
    else:
        probe = te.is_fp8_block_scaling_available if is_block(spec) else te.is_fp8_available
    available, reason = probe(return_reason=True)
    major, minor = te.get_device_compute_capability()
    if not available:
        raise Unsupported(f"{reason} This GPU has {major}.{minor}.")
    if isinstance(spec, FloatScaling) and is_block(spec) and major >= 10 and not spec.pow2:
        raise Unsupported("on Blackwell, block scaling runs as MXFP8 and needs power-of-two scales")


def use_device_of(x: Tensor) -> None:
    """Transformer Engine allocates on the current GPU, wherever its input is."""
    if not x.is_cuda:
        raise Unsupported(f"Transformer Engine runs only on NVIDIA GPUs, not on {x.device}")
    torch.cuda.set_device(x.device)


def check_dtype(spec: Spec, dtype: torch.dtype) -> None:
    if rotates(spec) and dtype != torch.bfloat16:
        raise Unsupported("Transformer Engine's Hadamard transform takes only bfloat16")


def block_unit(spec: Spec) -> int:
    """A matrix can be quantized only if its rows and its columns are multiples of this."""
    return {MXScaling: 32, NVFP4Scaling: 16}.get(type(spec), 1)


def depth_unit(spec: Spec) -> int:
    """The length of a GEMM's sum must be a multiple of this: 16 bytes, and whole MX blocks."""
    return 32 if isinstance(spec, MXScaling | NVFP4Scaling) else 16


def check_sizes(what: str, sizes: tuple[int, ...], unit: int) -> None:
    if not all(sizes):
        raise Unsupported("Transformer Engine computes no scale for an empty tensor")
    if any(size % unit for size in sizes):
        shown = " x ".join(map(str, sizes))
        raise Unsupported(f"Transformer Engine needs {what} in multiples of {unit}, not {shown}")
