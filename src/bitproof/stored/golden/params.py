"""The `params` of each op in a manifest, and the spec or recipe that they stand for."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from bitproof.formats import Format, element_format
from bitproof.recipes import (
    DelayedScaling,
    FloatScaling,
    MXRule,
    MXScaling,
    NVFP4Scaling,
    Recipe,
    Spec,
    spec_from_key,
)

FP8 = Literal["e4m3", "e5m2"]
Pair = tuple[int, int]


class Params(BaseModel):
    # A parameter that we do not know could change a bit, so it is refused.
    model_config = ConfigDict(extra="forbid", frozen=True)


class Cast(Params):
    format: str

    @property
    def element(self) -> Format:
        return element_format(self.format)


class Swizzle(Params):
    pass


class Quantizer(Params):
    def as_spec(self) -> Spec:
        raise NotImplementedError


class Current(Quantizer):
    format: FP8
    pow2: bool
    epsilon: float

    def as_spec(self) -> Spec:
        return FloatScaling(
            format=element_format(self.format), pow2=self.pow2, epsilon=self.epsilon
        )


class Block(Current):
    tile: Pair

    def as_spec(self) -> Spec:
        return FloatScaling(
            format=element_format(self.format),
            tile=self.tile,
            pow2=self.pow2,
            epsilon=self.epsilon,
            max_scale="input",
        )


class MXFP8(Quantizer):
    format: FP8
    block: Literal[32]
    rule: MXRule

    def as_spec(self) -> Spec:
        return MXScaling(format=element_format(self.format), rule=self.rule)


class NVFP4(Quantizer):
    tile: Pair
    rht: bool
    rounding: Literal["nearest"]

    def as_spec(self) -> Spec:
        return NVFP4Scaling(tile=self.tile, hadamard=self.rht)


class AOFloat8(Quantizer):
    format: FP8
    reduce_axis: Literal[-2, -1, 0, 1] | None
    pow2: bool

    def as_spec(self) -> Spec:
        return FloatScaling(
            format=element_format(self.format),
            tile=(None if self.reduce_axis is None else 1, None),
            pow2=self.pow2,
            epsilon=1e-12,
            convention="torchao",
        )


class AONVFP4(Quantizer):
    block: Literal[16]
    two_level: Literal[True]

    def as_spec(self) -> Spec:
        return NVFP4Scaling(convention="torchao")


class AnySpec(Quantizer):
    spec: dict[str, Any]

    def as_spec(self) -> Spec:
        return spec_from_key(json.dumps(self.spec))


class Delayed(Params):
    format: FP8
    history_len: int
    margin: int
    algo: Literal["max", "most_recent"]

    def as_spec(self) -> DelayedScaling:
        return DelayedScaling(
            format=element_format(self.format),
            history_len=self.history_len,
            margin=self.margin,
            algo=self.algo,
        )


class Linear(Params):
    out_dtype: Literal["fp32", "bf16", "fp16"]

    def as_recipe(self) -> Recipe:
        raise NotImplementedError


class CurrentLinear(Linear):
    recipe: Literal["current"]
    x_format: FP8
    w_format: FP8
    dy_format: FP8
    pow2: bool
    epsilon: float

    def as_recipe(self) -> Recipe:
        x, w, dy = (
            Current(format=fmt, pow2=self.pow2, epsilon=self.epsilon).as_spec()
            for fmt in (self.x_format, self.w_format, self.dy_format)
        )
        return Recipe(self.recipe, x, w, dy)


class BlockLinear(Linear):
    recipe: Literal["block"]
    format: FP8
    pow2: bool
    epsilon: float
    x_tile: Pair
    w_tile: Pair
    dy_tile: Pair

    def as_recipe(self) -> Recipe:
        x, w, dy = (
            Block(format=self.format, pow2=self.pow2, epsilon=self.epsilon, tile=tile).as_spec()
            for tile in (self.x_tile, self.w_tile, self.dy_tile)
        )
        return Recipe(self.recipe, x, w, dy)


class NVFP4Linear(Linear):
    recipe: Literal["nvfp4"]
    rht: bool
    weight_tile: Pair
    rounding: Literal["nearest"]

    def as_recipe(self) -> Recipe:
        activation = NVFP4Scaling(hadamard=self.rht)
        return Recipe(self.recipe, activation, NVFP4Scaling(tile=self.weight_tile), activation)


OPS: dict[str, TypeAdapter[Any]] = {
    "cast": TypeAdapter(Cast),
    "current": TypeAdapter(Current),
    "delayed": TypeAdapter(Delayed),
    "block": TypeAdapter(Block),
    "mxfp8": TypeAdapter(MXFP8),
    "nvfp4": TypeAdapter(NVFP4),
    "ao_float8": TypeAdapter(AOFloat8),
    "ao_nvfp4": TypeAdapter(AONVFP4),
    "quantize": TypeAdapter(AnySpec),
    "swizzle": TypeAdapter(Swizzle),
    "linear": TypeAdapter(
        Annotated[CurrentLinear | BlockLinear | NVFP4Linear, Field(discriminator="recipe")]
    ),
}
