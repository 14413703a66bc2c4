"""What a checkpoint's config says about its quantization, in each exporter's dialect."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import translate
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from bitproof.errors import BadInput
from bitproof.judge.weights.coded import Kind
from bitproof.recipes import Tile
from bitproof.stored.checkpoint.files import read_object

_KNOWN = "fp8, fbgemm_fp8, mxfp4, and the schemes of compressed-tensors and modelopt in its docs"
# compressed-tensors' names for what the files hold, with the bits and the kind of scale of each.
_FORMATS = {
    "nvfp4-pack-quantized": {(4, "nvfp4")},
    "mxfp4-pack-quantized": {(4, "mx")},
    "mxfp8-quantized": {(8, "mx")},
    "float-quantized": {(8, "float"), (8, "mx")},
}


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    bits: int
    tile: Tile
    input_bits: int = 0  # of its input, if each module stores a scale for that
    pow2: bool = False  # its float scales are powers of two
    element: str | None = None  # the FP8 format, where the config names one

    def __str__(self) -> str:
        if self.kind != "float":
            return "NVFP4" if self.kind == "nvfp4" else f"MXFP{self.bits}"
        height, width = self.tile
        per = "tensor" if height is None else "row" if width is None else f"{height}x{width} tile"
        return f"FP8 with a scale for each {per}"


_MXFP4 = Scheme("mx", 4, (1, 32))
_MODELOPT = {
    "FP8": Scheme("float", 8, (None, None), input_bits=8),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("float", 8, (1, None)),
    "FP8_PB_WO": Scheme("float", 8, (128, 128)),
    "NVFP4": Scheme("nvfp4", 4, (1, 16), input_bits=4),
    "NVFP4_AWQ": Scheme("nvfp4", 4, (1, 16), input_bits=4),
    "W4A16_NVFP4": Scheme("nvfp4", 4, (1, 16)),
    "W4A8_NVFP4_FP8": Scheme("nvfp4", 4, (1, 32), input_bits=8),
    "W4A8_MXFP4_FP8": Scheme("mx", 4, (1, 32), input_bits=8),
    "MXFP8": Scheme("mx", 8, (1, 32)),
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
}
Matcher = Callable[[str], object]


@dataclass(frozen=True)
class Transform:
    """A matrix of compressed-tensors' `transform_config`, and one place where it is applied."""

    name: str
    location: str  # such as input, or weight_input if it is folded into the weight
    applies_to: Matcher
    inverse: bool
    is_hadamard: bool  # it is stored as signs
    size: int | None  # None is the whole width


@dataclass
class Quantization:
    method: str
    schemes: list[tuple[Matcher, Scheme]]  # the first that matches a module's name applies
    ignored: Matcher
    scale_suffixes: tuple[str, ...]  # after the weight's name. The first is the usual one
    static_cache: bool = False  # the KV cache is FP8, under scales that are fixed
    transforms: list[Transform] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # where its files contradict each other

    def scheme_of(self, names: Iterable[str]) -> Scheme | None:
        """For a module that goes by any of these names."""
        names = list(names)
        if any(map(self.ignored, names)):
            return None
        return next((scheme for fits, scheme in self.schemes if any(map(fits, names))), None)


class _Arguments(BaseModel):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | str = False


class _Group(BaseModel):
    targets: list[str] = ["Linear"]
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None


class _Application(BaseModel):
    targets: list[str]
    location: str
    inverse: bool = False
    ignore: list[str] = []


class _Transform(BaseModel):
    type: str
    apply: list[_Application] = []
    head_dim: PositiveInt | None = None


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Layer(BaseModel):
    quant_algo: str


class _Config(BaseModel):
    """The keys of all dialects."""

    quant_method: str | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    activation_scheme: str | None = None
    fmt: str | None = None
    scale_fmt: str | None = None
    kv_cache_scheme: _Arguments | str | None = None
    expert_dtype: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    transform_config: _Transforms | None = None
    kv_cache_quant_algo: str | None = None
    quant_algo: str | None = None
    group_size: int | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _Layer] | None = None


def read_quantization(folder: Path, config: dict[str, Any]) -> Quantization | None:
    """None if the model is not quantized. `config` is that of config.json."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    given = config.get("quantization_config") or config.get("compression_config") or nested
    beside = read_object(folder / "hf_quant_config.json").get("quantization")
    if not (given or beside):
        return None
    try:
        own, other = (_Config.model_validate(each or {}) for each in (given, beside))
        method = own.quant_method or ("modelopt" if beside or own.quant_algo else "")
        if method.startswith("modelopt"):
            return _modelopt(own, other)
        if method == "compressed-tensors":
            return _compressed_tensors(own)
        return _transformers(method, own)
    except ValidationError as error:
        problem = error.errors()[0]
        why = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except re.error as error:
        why = f"{error.pattern!r} is no regular expression"
    raise BadInput(f"cannot read the quantization config in {folder}: {why}")


def _unknown(name: str) -> BadInput:
    return BadInput(f"the checkpoint is quantized as {name}. bitproof reads only {_KNOWN}")


def _any_of(patterns: Iterable[str]) -> Matcher:
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda name: any(pattern.match(name) for pattern in compiled)


def _transformers(method: str, config: _Config) -> Quantization:
    left = config.modules_to_not_convert or config.ignored_layers or []
    ignored = _any_of(rf"(?:{key})(?:(?<=\.)|(?=\.|$))|.*{re.escape(key)}$" for key in left)
    if method == "mxfp4":
        return Quantization(method, [(_any_of([".*experts"]), _MXFP4)], ignored, ("_scales",))
    if method not in ("fp8", "fbgemm_fp8"):
        raise _unknown(method or "a method with no name")
    tile = config.weight_block_size or ((None, None) if method == "fp8" else (1, None))
    static, pow2 = config.activation_scheme == "static", config.scale_fmt == "ue8m0"
    named = re.search("e4m3|e5m2", (config.fmt or "").lower())
    scheme = Scheme("float", 8, tile, 8 * static, pow2, element=named[0] if named else None)
    schemes: list[tuple[Matcher, Scheme]] = [(bool, scheme)]
    if config.expert_dtype == "fp4":
        schemes.insert(0, (_any_of([r".*\.experts\b"]), _MXFP4))
    suffixes = ("_scale_inv",) if config.weight_block_size else ("_scale", "_scale_inv")
    return Quantization(method, schemes, ignored, suffixes)


def _named(targets: Iterable[str]) -> Matcher:
    return _any_of(t[3:] if t.startswith("re:") else re.escape(t) + "$" for t in targets)


def _is_class(target: str) -> bool:
    """Only a loader knows which modules have a class."""
    return target[:1].isupper()


def _is_static_fp8(cache: _Arguments | str | None) -> bool:
    if isinstance(cache, _Arguments):
        return not cache.dynamic and (cache.type, cache.num_bits) == ("float", 8)
    return (cache or "").upper() == "FP8"


def _compressed_tensors(config: _Config) -> Quantization:
    if "sparse" in (config.format or "") or "marlin" in (config.format or ""):
        raise _unknown(f"compressed-tensors' {config.format}")
    groups = [
        (g, _scheme(g, g.weights)) for g in (config.config_groups or {}).values() if g.weights
    ]
    schemes = [(_named(group.targets), scheme) for group, scheme in groups]
    schemes += [(bool, scheme) for group, scheme in groups if any(map(_is_class, group.targets))]
    found = Quantization("compressed-tensors", schemes, _named(config.ignore or []), ("_scale",))
    found.static_cache = _is_static_fp8(config.kv_cache_scheme)
    for group, scheme in groups:
        stored = group.format or config.format or ""
        if stored in _FORMATS and (scheme.bits, scheme.kind) not in _FORMATS[stored]:
            found.problems.append(f"the config has the format {stored}, for {scheme}")
    for name, transform in (config.transform_config or _Transforms()).config_groups.items():
        kind = "hadamard" in transform.type, transform.head_dim
        found.transforms += (
            Transform(name, at.location, _applies(at), at.inverse, *kind) for at in transform.apply
        )
    return found


def _applies(at: _Application) -> Matcher:
    targets = bool if any(map(_is_class, at.targets)) else _named(at.targets)
    ignored = _named(at.ignore)
    return lambda module: targets(module) and not ignored(module)


def _scheme(group: _Group, weights: _Arguments) -> Scheme:
    inputs = group.input_activations
    static = inputs.num_bits if inputs and inputs.dynamic is not True else 0
    if inputs and static and (inputs.type != "float" or static not in (4, 8)):
        raise _unknown(f"compressed-tensors' {inputs.type}{static} activations")
    size = weights.group_size if (weights.group_size or 0) > 0 else None
    match weights.type, weights.num_bits, weights.strategy or ("group" if size else "tensor"):
        case "float", 4, "tensor_group":
            return Scheme("nvfp4", 4, (1, size or 16), static)
        case "float", 4 | 8 as bits, "group" if size == 32:
            return Scheme("mx", bits, (1, 32), static)
        case "float", 8, "tensor":
            return Scheme("float", 8, (None, None), static)
        case "float", 8, "channel" | "group":
            return Scheme("float", 8, (1, size), static)
        case "float", 8, "block" if weights.block_structure:
            return Scheme("float", 8, weights.block_structure, static)
    raise _unknown(f"compressed-tensors' {weights.type}{weights.num_bits} by {weights.strategy}")


def _modelopt(own: _Config, beside: _Config) -> Quantization:
    def scheme(algorithm: str | None) -> Scheme:
        if (found := _MODELOPT.get((algorithm or "").upper())) is None:
            raise _unknown(f"modelopt's {algorithm}")
        size = beside.group_size or own.group_size
        return (
            Scheme("nvfp4", 4, (1, size), found.input_bits)
            if size and found.kind == "nvfp4"
            else found
        )

    algorithm = own.quant_algo or beside.quant_algo
    layers = beside.quantized_layers or own.quantized_layers
    schemes: list[tuple[Matcher, Scheme]]
    if algorithm == "MIXED_PRECISION" and layers:
        by_scheme: dict[Scheme, set[str]] = {}
        for name, layer in layers.items():
            by_scheme.setdefault(scheme(layer.quant_algo), set()).add(name)
        schemes = [(_under(names), each) for each, names in by_scheme.items()]
    else:
        schemes = [(bool, scheme(algorithm))]
    ignored = _any_of(
        map(translate, own.ignore or own.exclude_modules or beside.exclude_modules or [])
    )
    found = Quantization("modelopt", schemes, ignored, ("_scale", "_weight_scale"))
    found.static_cache = any(map(_is_static_fp8, (own.kv_cache_scheme, beside.kv_cache_quant_algo)))
    if own.quant_algo and beside.quant_algo and own.quant_algo != beside.quant_algo:
        found.problems.append(
            f"config.json says {own.quant_algo}, and hf_quant_config.json {beside.quant_algo}"
        )
    return found


def _under(modules: set[str]) -> Matcher:
    """Matches these modules and their children."""
    return lambda name: any(name[: at.start()] in modules for at in re.finditer(r"\.|$", name))
