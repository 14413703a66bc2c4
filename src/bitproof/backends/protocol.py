"""What a backend can offer: one small protocol for each capability.

A backend is any object that has some of these members. It need not inherit from them, and each one
that it has turns on more checks. Importing this module loads no torch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeGuard, TypeVar

from bitproof.devices import simulated_gpu

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from bitproof.formats import Format
    from bitproof.parallel.xla_fsdp import XLAFSDPStrategy
    from bitproof.quant import Quantized
    from bitproof.recipes import DelayedScaling, Recipe, Spec

Arithmetic = Literal["native", "simulated", "emulated", "undeclared"]
Capability = TypeVar("Capability")


class Unsupported(Exception):
    """Raised for what a backend does not offer. The case is skipped, with this reason."""


class SupportsQuantize(Protocol):
    def quantize(self, x: Tensor, spec: Spec, columnwise: bool, /) -> Quantized:
        """As `bitproof.quantize`. Under delayed scaling this is a first step, with scale 1."""


class SupportsDequantize(Protocol):
    def dequantize(self, q: Quantized, /) -> Tensor:
        """The float32 values that the codes and scales stand for."""


class SupportsCast(Protocol):
    def cast(self, x: Tensor, fmt: Format, stochastic: bool, /) -> Tensor:
        """A saturating cast with no scale, which gives one code per element."""


class SupportsHadamard(Protocol):
    def hadamard(self, x: Tensor, /) -> Tensor:
        """NVFP4's transform along the rows of a matrix, as bf16."""


class SupportsSwizzle(Protocol):
    def swizzle(self, scales: Tensor, /) -> Tensor:
        """Scale bytes in zero-padded 128x4 tiles, flattened."""


class SupportsTransposeScales(Protocol):
    def transpose_scales(self, scales: Tensor, /) -> Tensor:
        """1x128 scales as [blocks, M], with M zero-padded to a multiple of 4."""


class SupportsDelayed(Protocol):
    def delayed(
        self, steps: Iterable[Tensor], spec: DelayedScaling, /
    ) -> Iterator[tuple[Quantized, Tensor, Tensor]]:
        """For each step: the quantized tensor, then the scale and the history after the update."""


class SupportsGemm(Protocol):
    def gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype, /) -> Tensor:
        """left @ right^T, in `dtype`."""


class SupportsFastGemm(Protocol):
    def fast_gemm(self, left: Quantized, right: Quantized, dtype: torch.dtype, /) -> Tensor:
        """As `gemm`, with fast accumulation. Called only for native recipes with no block scale."""


class SupportsGemmToFp8(Protocol):
    def gemm_to_fp8(
        self, left: Quantized, right: Quantized, fmt: Format, scale: Tensor, /
    ) -> Tensor:
        """The codes of (left @ right^T) * scale. All three scales are those of a whole tensor."""


class SupportsLinear(Protocol):
    def linear(self, linear: nn.Linear, recipe: Recipe, /) -> nn.Module:
        """A quantized layer that holds the same Parameter objects."""


class SupportsLayerNormLinear(Protocol):
    def layernorm_linear(
        self, norm: nn.LayerNorm | nn.RMSNorm, linear: nn.Linear, recipe: Recipe, /
    ) -> nn.Module:
        """A layer that holds the same Parameter objects, and returns (y, ln_out)."""


class SupportsGroupedLinear(Protocol):
    def grouped_linear(self, weight: Tensor, recipe: Recipe, /) -> nn.Module:
        """A layer for weights like this one, [experts, N, K]. It holds no parameter.

        It is called as `layer(x, weight, ends)`. The rows of x are sorted by expert, and the int32
        `ends` has where each expert's end. Any later rows are padding, whose results are not read.
        """


class SupportsGroupedMm(Protocol):
    def grouped_mm(self, x: Tensor, weight: Tensor, ends: Tensor, /) -> Tensor:
        """As a call of that layer, in bf16 with no quantization. It is differentiable."""


class SupportsAllGather(Protocol):
    def all_gather(self, x: Tensor, spec: Spec, mesh: DeviceMesh, columnwise: bool, /) -> Quantized:
        """What `quantize` gives for the rows of all ranks of a 1D mesh. They travel as codes."""


class SupportsParallelLinear(Protocol):
    def parallel_linear(
        self,
        linear: nn.Linear,
        recipe: Recipe,
        mesh: DeviceMesh,
        style: Literal["column", "row"],
        quantized_gather: bool,
        /,
    ) -> nn.Module:
        """This rank's part of the layer, with sequence parallelism, on plain local tensors."""


class SupportsConvert(Protocol):
    def convert(
        self, model: nn.Module, recipe: Recipe, skip: Sequence[str], quantized_gather: bool, /
    ) -> None:
        """Quantize, in place, every linear layer that `skip` does not name. `shard` may follow."""


class SupportsShard(Protocol):
    def shard(self, model: nn.Module, layers: Sequence[str], **options: Any) -> None:
        """As `bitproof.parallel.shard`."""


class SupportsClipGradNorm(Protocol):
    def clip_grad_norm(
        self, parameters: Iterable[Tensor], max_norm: float, /, *, norm_type: float = 2.0
    ) -> Tensor | float:
        """As torch's `clip_grad_norm_`. With `pp_group` or `pp_mesh`, pipeline cases run too."""


class SupportsFsdp2ClipGradNorm(Protocol):
    def fsdp2_clip_grad_norm(
        self,
        parameters: Iterable[Tensor],
        max_norm: float,
        /,
        *,
        fsdp_group: ProcessGroup | None,
    ) -> Tensor | float:
        """As AReaL's function, which is given the process groups.

        It may also take `tp_group`, `pp_group`, `norm_type` and `offload_params`. A case that needs
        an argument which it lacks is skipped.
        """


class SupportsXlaClipGradNorm(Protocol):
    def xla_clip_grad_norm(self, model: nn.Module, max_norm: float, norm_type: float, /) -> Tensor:
        """Clip the gradients of a model under torch-xla's FSDP wrapper, and return their norm."""


class HasXlaStrategy(Protocol):
    @property
    def xla_strategy(self) -> type[XLAFSDPStrategy]:
        """A class with the interface of Lightning Fabric's XLAFSDPStrategy."""


class HasFormats(Protocol):
    @property
    def formats(self) -> Sequence[Format]:
        """Formats that `cast` takes besides those of the backend's recipes."""


class SupportsDefine(Protocol):
    def define(self, spec: Spec, /) -> Spec:
        """The spec as this backend documents it. The oracle then follows that definition."""


class SupportsSource(Protocol):
    def source(self, spec: Spec, /) -> str:
        """For bug reports: Python with no bitproof, which sets `codes` and `scales` from `x`."""


class SupportsIsNative(Protocol):
    def is_native(self, recipe: Recipe, device: torch.device, /) -> bool:
        """Whether the recipe's GEMMs run on low-precision hardware, real or simulated."""


class SupportsFastAccumulation(Protocol):
    def fast_accumulation(self, recipe: Recipe, /) -> Collection[str]:
        """Which of "fprop", "dgrad" and "wgrad" use fast accumulation in a native layer.

        The others, and `gemm`, must then promote. Without this member, any GEMM may be fast.
        """


class HasRoundsBeforeBias(Protocol):
    @property
    def rounds_before_bias(self) -> bool:
        """Whether the GEMM's result is rounded to the activation dtype before bias is added."""


def member_of(capability: type) -> str:
    """The name of the one member that a protocol of this module declares."""
    (name,) = (name for name in vars(capability) if not name.startswith("_"))
    return name


CAPABILITIES: dict[str, type] = {
    member_of(value): value
    for name, value in list(globals().items())
    if name.startswith(("Supports", "Has"))
}


def offers(backend: object, capability: type[Capability]) -> TypeGuard[Capability]:
    return hasattr(backend, member_of(capability))


def define_spec(backend: object, spec: Spec) -> Spec:
    return backend.define(spec) if offers(backend, SupportsDefine) else spec


def declared_fast(backend: object, recipe: Recipe) -> Collection[str] | None:
    """The GEMMs that the backend declares to use fast accumulation, or None if it does not say."""
    about = {"gemm", "linear", "layernorm_linear", "grouped_linear", "parallel_linear", "convert"}
    if offers(backend, SupportsFastAccumulation) and _stands(backend, "fast_accumulation", about):
        return backend.fast_accumulation(recipe)
    return None


def has_fast_gemm(backend: object) -> bool:
    return offers(backend, SupportsFastGemm) and _stands(backend, "fast_gemm", {"gemm"})


def grouped_linear_of(backend: object, weight: Tensor, recipe: Recipe) -> nn.Module:
    """A base class's experts do not stand in for those of a backend that has its own layers."""
    about = {"linear", "convert"}
    if offers(backend, SupportsGroupedLinear) and _stands(backend, "grouped_linear", about):
        return backend.grouped_linear(weight, recipe)
    raise Unsupported("the backend has no grouped_linear method of its own")


def _stands(backend: object, member: str, about: set[str]) -> bool:
    """A base class's member is void once a subclass has replaced the methods that it is about."""
    for owner in (backend, *type(backend).__mro__):
        own = getattr(owner, "__dict__", {})
        if member in own:
            return True
        if own.keys() & about:
            return False
    return True


def arithmetic_of(backend: object, recipe: Recipe | None, device: torch.device) -> Arithmetic:
    """How the backend runs a recipe's GEMMs. A CPU has no low-precision hardware to declare."""
    simulated = simulated_gpu(device)
    if not offers(backend, SupportsIsNative):
        return "emulated" if device.type == "cpu" and not simulated else "undeclared"
    if not (recipe and backend.is_native(recipe, device)):
        return "emulated"
    return "simulated" if simulated else "native"
