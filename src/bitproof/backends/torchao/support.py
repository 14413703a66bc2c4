"""What torchao offers: which specs, at which shapes."""

from dataclasses import replace

import torch
import torchao
from packaging.version import Version
from torch import Tensor

from bitproof.backends.protocol import Unsupported
from bitproof.quant.elements import FP8_DTYPES
from bitproof.recipes import FloatScaling, MXScaling, NVFP4Scaling, Spec

PER_TENSOR, PER_ROW = (None, None), (1, None)
_EPSILON = 1e-12  # the floor that torchao.float8 puts on an amax


def define(spec: Spec) -> Spec:
    match spec:
        case FloatScaling() if spec.tile in (PER_TENSOR, PER_ROW):
            return replace(spec, convention="torchao", epsilon=_EPSILON)
        case FloatScaling():
            raise Unsupported(
                "torchao's block scaling is Triton kernels, which this adapter does not drive"
            )
        case MXScaling() if spec.format in FP8_DTYPES:
            return replace(spec, on_inf="saturate")
        case MXScaling():
            raise Unsupported("this adapter drives torchao's MX formats only with FP8 elements")
        case NVFP4Scaling() if Version(torchao.__version__).release < (0, 17):
            raise Unsupported(
                "before 0.17, torchao divides by NVFP4's scales where later versions multiply. "
                "That is as valid, but it rounds differently and no spec describes it"
            )
        case NVFP4Scaling():
            return NVFP4Scaling(convention="torchao")
    raise Unsupported("torchao has no delayed scaling")


def is_native(spec: Spec, device: torch.device) -> bool:
    return (
        isinstance(spec, FloatScaling)
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def check_gathers(spec: Spec) -> None:
    if spec.tile != PER_TENSOR:
        raise Unsupported("torchao gathers in low precision only under one scale for the tensor")


def check_blocks(x: Tensor, block: int) -> None:
    if x.dtype == torch.float16:
        raise Unsupported("torchao's MXFP8 and NVFP4 take no float16")
    if x.shape[-1] % block:
        raise Unsupported(f"torchao takes only whole blocks of {block}")
