"""Quantization specs and recipes, as plain data.

A spec holds every choice that changes a bit of one quantized tensor. A recipe gives a spec to each
operand of a linear layer. docs/runtime.md states the arithmetic.
"""

import json
import math
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar, Literal, get_args, get_origin

from bitproof.errors import BadInput, unknown
from bitproof.formats import E2M1, E4M3, E5M2, E8M0, Format, element_format

# The rows and columns of the elements that share one scale. None spans the whole dimension.
Tile = tuple[int | None, int | None]
# Whose order of operations and whose edge cases apply: Transformer Engine's kernels, or torchao's.
Convention = Literal["te", "torchao"]
MXRule = Literal["rceil", "floor", "ceil", "even"]
# What is rounded to the input's dtype: nothing, the scales, or the scaled elements too.
Precision = Literal["float32", "input_scales", "input"]
# How zeros, and tiles whose amax is tiny, huge or not finite, are compared with the oracle.
Edges = Literal["bits", "values"]

# The fixed "random" signs of NVFP4's 16-point Hadamard transform.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
# Random bits per element in stochastic rounding, as in Transformer Engine.
RANDOM_BITS = 8
# The largest value that an NVFP4 code times its block scale can have.
NVFP4_RANGE = E4M3.max * E2M1.max


@dataclass(frozen=True)
class Scale:
    """One of the scales that are stored beside the codes: a matrix with one entry per tile."""

    name: str  # its key in `Quantized.scales`
    format: Format | None  # its entries are codes of this format, or float32 values if None
    # Multiplying by the scale decodes a code, or encodes a value. Dividing does the other.
    direction: Literal["decode", "encode"]
    tile: Tile  # the elements that one entry covers
    unit: float = 1.0  # the entry that stands for a factor of 1


# `spec.scales` is read in every call of a quantizer, so the scales that never vary are built once.
_DELAYED_SCALE = Scale("scale_inv", None, "decode", (None, None))
_MX_SCALE = Scale("scale_e8m0", E8M0, "decode", (1, 32))
# The scale of a 16x16 NVFP4 tile is stored once for each of the tile's rows.
_NVFP4_BLOCK_SCALE = Scale("scale_e4m3", E4M3, "decode", (1, 16))
_NVFP4_TENSOR_SCALES = {
    "te": Scale("amax", None, "decode", (None, None), unit=NVFP4_RANGE),
    "torchao": Scale("tensor_scale", None, "decode", (None, None)),
    "compressed_tensors": Scale("global_scale", None, "encode", (None, None)),
}


def _detail(default: Any) -> Any:
    """A field that tells the oracle how another library computes. It changes no layout."""
    return field(default=default, metadata={"detail": True})


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise BadInput(message)


@dataclass(frozen=True, kw_only=True)
class _Spec:
    kind: ClassVar[str]
    # The spec as JSON. It is stored, not derived, so that torch.compile sees a constant.
    key: str = field(init=False, repr=False, compare=False)
    # The names of the details that are set.
    details: tuple[str, ...] = field(init=False, repr=False, compare=False)
    edges: Edges = _detail("bits")

    def __post_init__(self) -> None:
        values: dict[str, Any] = {"kind": self.kind}
        for item in (item for item in fields(self) if item.init):
            value = getattr(self, item.name)
            if get_origin(item.type) is Literal and value not in get_args(item.type):
                raise unknown(item.name, value, get_args(item.type))
            if item.type is bool:
                _require(isinstance(value, bool), f"{item.name} must be a bool, not {value!r}")
            if item.type is Format:
                value = element_format(value)
            if item.name == "tile":
                _require(
                    isinstance(value, tuple | list)
                    and len(value) == 2
                    and all(size is None or (type(size) is int and size > 0) for size in value),
                    f"tile must be two positive integers or None, not {value!r}",
                )
                value = tuple(value)
            object.__setattr__(self, item.name, value)
            values[item.name] = value.name if isinstance(value, Format) else value
        object.__setattr__(self, "key", json.dumps(values))
        details = (f.name for f in fields(self) if f.metadata and values[f.name] != f.default)
        object.__setattr__(self, "details", tuple(details))

    @property
    def scales(self) -> tuple[Scale, ...]:
        """The scale of each tile, and then any scale of the whole tensor."""
        raise NotImplementedError

    @property
    def scale_names(self) -> tuple[str, ...]:
        return tuple(scale.name for scale in self.scales)


def _require_fp8(spec: "FloatScaling | DelayedScaling") -> None:
    _require(spec.format.bits == 8, f"{type(spec).__name__} needs E4M3 or E5M2, not {spec.format}")


@dataclass(frozen=True, kw_only=True)
class FloatScaling(_Spec):
    """FP8 with one float32 scale per tile, from the tile's own amax."""

    kind: ClassVar[str] = "float"
    format: Format = E4M3
    tile: Tile = (None, None)
    pow2: bool = False  # round the scale down to a power of two
    epsilon: float = 0.0  # a smaller amax is raised to this
    # A scale that overflows is replaced by the largest value of float32, or of the input's dtype.
    max_scale: Literal["float32", "input"] = "float32"
    convention: Convention = "te"
    # With s = Q / amax and d = amax / Q, the codes are those of x * s, x / d or x * (1 / d).
    # "both" multiplies by s, and stores d.
    order: Literal["multiply", "divide", "invert", "both"] = _detail("multiply")
    reciprocal: bool = _detail(False)  # s or d is a product with its divisor's reciprocal
    precision: Precision = _detail("float32")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fp8(self)
        _require(0 <= self.epsilon < math.inf, f"epsilon must be finite and >= 0: {self.epsilon}")

    @property
    def scales(self) -> tuple[Scale, ...]:
        if self.convention == "te":
            return (Scale("scale_inv", None, "decode", self.tile),)
        return (Scale("scale", None, "encode", self.tile),)


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(_Spec):
    """FP8 with one float32 scale per tensor, from the amax of earlier steps."""

    kind: ClassVar[str] = "delayed"
    tile: ClassVar[Tile] = (None, None)
    format: Format = E4M3
    margin: int = 0  # bits of headroom: the scale is divided by 2^margin
    history_len: int = 1024  # steps
    algo: Literal["max", "most_recent"] = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fp8(self)
        _require(1 <= self.history_len <= 2**20, f"history_len {self.history_len} not in 1..2^20")
        _require(abs(self.margin) <= 100, f"margin {self.margin} not in -100..100")

    @property
    def scales(self) -> tuple[Scale, ...]:
        return (_DELAYED_SCALE,)


@dataclass(frozen=True, kw_only=True)
class MXScaling(_Spec):
    """Microscaling: elements of any format, with one E8M0 scale per 32 elements of a row."""

    kind: ClassVar[str] = "mx"
    tile: ClassVar[Tile] = _MX_SCALE.tile
    format: Format = E4M3
    rule: MXRule = "rceil"
    # An infinite amax makes the block NaN, or gets a finite scale under which it saturates.
    on_inf: Literal["nan", "saturate"] = "nan"
    # The significand from which "even" rounds up. By default, where the format's own rounding does.
    threshold: float | None = _detail(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(1 < (self.threshold or 2) <= 2, f"threshold {self.threshold} not in (1, 2]")

    @property
    def scales(self) -> tuple[Scale, ...]:
        return (_MX_SCALE,)


@dataclass(frozen=True, kw_only=True)
class NVFP4Scaling(_Spec):
    """NVFP4: E2M1 elements, one E4M3 scale per tile, and one float32 value per tensor."""

    kind: ClassVar[str] = "nvfp4"
    format: ClassVar[Format] = E2M1
    tile: Tile = (1, 16)
    hadamard: bool = False  # applies to the columnwise copy only
    stochastic: bool = False  # round the elements at random, and not to nearest
    convention: Literal["te", "torchao", "compressed_tensors"] = "te"
    # Under torchao's convention: divide by a constant as CUDA does, through its float32 reciprocal.
    reciprocal: bool = False
    order: Literal["multiply", "divide"] = _detail("multiply")  # how the scales are applied
    precision: Precision = _detail("float32")
    floor: float | None = _detail(None)  # the least block scale, in place of the convention's
    filler: float | None = _detail(None)  # for a block of zeros, and in place of a scale of zero

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.tile in ((1, 16), (16, 16)), f"NVFP4 tiles are 1x16 or 16x16: {self.tile}")
        for name, value in (("floor", self.floor), ("filler", self.filler)):
            _require(0 <= (value or 0) <= E4M3.max, f"{name} {value} not in 0..448")

    @property
    def scales(self) -> tuple[Scale, ...]:
        return _NVFP4_BLOCK_SCALE, _NVFP4_TENSOR_SCALES[self.convention]


Spec = FloatScaling | DelayedScaling | MXScaling | NVFP4Scaling


@cache
def spec_from_key(key: str) -> Spec:
    """The inverse of `spec.key`."""
    values = json.loads(key)
    kinds = {cls.kind: cls for cls in get_args(Spec)}
    kind = values.pop("kind", None)
    if kind not in kinds:
        raise unknown("kind of spec", kind, kinds)
    return kinds[kind](**values)


def without_details(spec: Spec) -> Spec:
    """The spec that a backend is handed. It knows its own arithmetic."""
    if not spec.details:
        return spec
    plain: dict[str, Any] = {f.name: f.default for f in fields(spec) if f.name in spec.details}
    if "order" in plain:
        plain["reciprocal"] = False
    return replace(spec, **plain)


def rotates(spec: Spec) -> bool:
    """Whether the columnwise copy is Hadamard-transformed."""
    return isinstance(spec, NVFP4Scaling) and spec.hadamard


def transposes(spec: Spec) -> bool:
    """Whether the columnwise copy is just the transpose of the rowwise one."""
    return spec.tile[0] == spec.tile[1] and not rotates(spec) and not is_stochastic(spec)


def skips_nan(spec: Spec) -> bool:
    """Whether the amax of a tile ignores any NaN in it."""
    return not isinstance(spec, MXScaling) and getattr(spec, "convention", "te") == "te"


def is_stochastic(spec: Spec) -> bool:
    return isinstance(spec, NVFP4Scaling) and spec.stochastic


@dataclass(frozen=True)
class Recipe:
    """The specs of a linear layer's three operands.

    The GEMMs are fprop = input @ weight^T, dgrad = grad_output @ weight, and
    wgrad = grad_output^T @ input. Each operand enters one as its rowwise copy, and another as its
    columnwise copy.
    """

    name: str
    input: Spec
    weight: Spec
    grad_output: Spec
    # If set, LayerNormLinear quantizes the norm's float32 output without first rounding it to the
    # activation dtype, unless the layer also returns that output.
    fused_norm: bool = False

    def __post_init__(self) -> None:
        _require(
            len({(type(spec), spec.tile[1]) for spec in self.specs}) == 1,
            "the operands of a recipe must share one kind of spec and one tile width",
        )
        _require(
            rotates(self.input) == rotates(self.grad_output) and not rotates(self.weight),
            "the Hadamard transform must be on both input and grad_output or on neither, and never "
            "on weight: otherwise it does not cancel",
        )

    @property
    def specs(self) -> tuple[Spec, Spec, Spec]:
        return self.input, self.weight, self.grad_output


_ROW = FloatScaling(tile=(1, None), pow2=True, epsilon=1e-12, convention="torchao")
_STRIP = FloatScaling(tile=(1, 128), pow2=True, max_scale="input")
_SQUARE = FloatScaling(tile=(128, 128), pow2=True, max_scale="input")
_MXFP4 = MXScaling(format=E2M1)

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "delayed",
            DelayedScaling(),
            DelayedScaling(),
            DelayedScaling(format=E5M2),
            fused_norm=True,
        ),
        Recipe("current", FloatScaling(), FloatScaling(), FloatScaling(format=E5M2)),
        Recipe("rowwise", _ROW, _ROW, _ROW),
        Recipe("block", _STRIP, _SQUARE, _STRIP),
        Recipe("mxfp8", MXScaling(), MXScaling(), MXScaling()),
        Recipe(
            "nvfp4",
            NVFP4Scaling(hadamard=True),
            NVFP4Scaling(tile=(16, 16)),
            NVFP4Scaling(hadamard=True, stochastic=True),
        ),
        Recipe("mxfp4", _MXFP4, _MXFP4, _MXFP4),
    )
}


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    return RECIPES[recipe]


def as_spec(spec: Spec | Recipe | str) -> Spec:
    """A recipe, or its name, stands for the spec of its forward input."""
    return spec if isinstance(spec, _Spec) else as_recipe(spec).input
