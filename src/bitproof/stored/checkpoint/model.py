"""Sorts a model's tensors into weights, with their scales, and decodes them."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitproof.errors import BadInput
from bitproof.formats import E2M1, E4M3, E5M2, E8M0
from bitproof.judge.weights.causes import Blame
from bitproof.judge.weights.coded import Coded, Names, widened
from bitproof.judge.weights.verdict import failure
from bitproof.oracle import Array, decode
from bitproof.stored.checkpoint.config import Quantization, Scheme, Transform, read_quantization
from bitproof.stored.checkpoint.files import Stored, read_object, read_tensors

SMALLEST_SCALE = 2.0**-126  # GPUs take a smaller one for zero
NO_INVERSE = "the scale is too small to be inverted in float32"
_ELEMENTS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, "U8": E2M1, "I8": E2M1, "F4": E2M1}
_SCALE_CODES = {"F8_E4M3": E4M3, "F8_E8M0": E8M0, "U8": E8M0}
_SCALE_TYPES = {
    "float": ("F32", "BF16", "F16", "F8_E8M0", "U8"),
    "mx": ("U8", "F8_E8M0"),
    "nvfp4": ("F8_E4M3",),
}
_FACTORS = {"compressed-tensors": ("_global_scale",), "modelopt": ("_scale_2", "_weight_scale_2")}
# What an exporter adds beside the codes.
_ADDED = re.compile(
    r"(^|[._])(weight|input|output|activation|pre_quant|k|v|q|kv|prob|proj)_(global_)?scale(s|_inv|_2)?$"
    r"|_zero_point$|\.weight_shape$|\.input_scale_ub$|\.[kv]_bias$"
)
# These families keep each expert as [K, N].
_TRANSPOSED = ("gpt_oss", "llama4")
# transformers' Conv1D keeps its weight so too. ModelOpt turns it as it exports.
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_RENAMED = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_RENAMED |= {"embed_out": "lm_head"}
_WRAPPERS = ("model", "language_model", "transformer", "_orig_mod")


def canonical(key: str) -> str:
    """A name that does not depend on the release of transformers that saved the model."""
    parts = key.removesuffix(".weight").split(".")
    return ".".join(_RENAMED.get(part, part) for part in parts if part not in _WRAPPERS)


@dataclass
class Entry:
    """A parameter of the model: one plain tensor, or codes with their scales."""

    name: str  # the key that it would have if it were not quantized
    stored: Stored
    quantized: bool = False
    turned: bool = False  # it is stored transposed, or each of its experts is
    scheme: Scheme | None = None  # what the config says of it
    scales: Stored | None = None
    factor: Stored | None = None
    missing: list[str] = field(default_factory=list)  # the names of scales that should be there

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        """As [experts, N, K] or [N, K], if it is a weight."""
        shape = self.stored.shape
        if self.stored.key.endswith("_blocks") and len(shape) > 2:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        if self.turned:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if self.quantized and self.stored.dtype in ("U8", "I8"):
            shape = (*shape[:-1], 2 * shape[-1])
        return shape

    def values(self, expert: int | None = None) -> Array:
        """The whole tensor, or one expert's matrix."""
        if self.quantized:
            return self.coded(expert).decoded()
        return self._of(self.stored.read(), expert)

    def _of(self, whole: Array, expert: int | None) -> Array:
        if expert is None:
            return whole.swapaxes(-1, -2) if self.turned and whole.ndim > 1 else whole
        return whole[expert].T if self.turned and whole.ndim == 3 else whole[expert]

    def coded(self, expert: int | None = None) -> Coded:
        """Raises `Mismatch` if the tensors are not what the config says."""
        scheme, key = self.scheme, self.stored.key
        if scheme is None:
            raise failure(Blame(key, "it is quantized, and the config says that it is not"))
        fmt = _ELEMENTS[self.stored.dtype]
        if fmt.bits != scheme.bits:
            raise failure(Blame(key, f"the config says {scheme}", f"it is {self.stored.dtype}"))
        if scheme.element not in (None, fmt.name):
            says = f"the config says {scheme.element}"
            raise failure(Blame(key, says, f"it is {self.stored.dtype}"))
        if self.missing or not self.scales:
            raise failure(Blame(self.missing[0], "a scale is missing"))
        *_, rows, columns = self.shape
        tile = scheme.tile[0] or rows, scheme.tile[1] or columns
        codes = self._of(self.stored.read(), expert).reshape(rows, -1)
        names = Names(key, self.scales.key, self.factor.key if self.factor else None)
        if self.scales.dtype not in _SCALE_TYPES[scheme.kind]:
            detail = f"its scales cannot be {self.scales.dtype}"
            raise failure(Blame(names.scales, f"the config says {scheme}", detail))
        grid = -(-rows // tile[0]), -(-columns // tile[1])
        scales = self._scales(self.scales, grid, expert)
        if scheme.pow2 and not np.isin(np.frexp(scales[np.isfinite(scales)])[0], (0, 0.5)).all():
            raise failure(
                Blame(names.scales, "the config says ue8m0, and a scale is no power of 2")
            )
        factor = 1.0
        if self.factor:
            factor = float(self._scales(self.factor, (1, 1), expert).item())
            if 0 < abs(factor) < SMALLEST_SCALE:
                raise failure(Blame(self.factor.key, NO_INVERSE, f"it is {factor:.3g}"))
            if self.factor.key.endswith("_global_scale"):
                factor = 1 / factor if 0 < abs(factor) < math.inf else math.nan
        return Coded(np.ascontiguousarray(codes), fmt, scheme.kind, scales, tile, names, factor)

    def _scales(self, stored: Stored, grid: tuple[int, int], expert: int | None) -> Array:
        values = stored.read()
        if expert is not None and values.shape[:1] == self.shape[:1]:
            values = self._of(values, expert)
        if np.squeeze(values).shape != tuple(size for size in grid if size != 1):
            turned = np.squeeze(values).shape == grid[::-1]
            cause = "the scales are transposed" if turned else "the scales have the wrong shape"
            detail = (
                f"{self.scheme} on {list(self.shape)} needs {list(grid)}, not {list(stored.shape)}"
            )
            raise failure(Blame(stored.key, cause, detail))
        fmt = _SCALE_CODES.get(stored.dtype)
        return (decode(values, fmt) if fmt else widened(np.asarray(values))).reshape(grid)


class Model:
    def __init__(
        self,
        tensors: dict[str, Stored],
        config: dict[str, Any],
        quantization: Quantization | None = None,
    ) -> None:
        self.tensors = tensors
        self.config = config
        self.quantization = quantization
        self.problems = list(quantization.problems) if quantization else []  # of its other files
        self.family = str(config.get("model_type"))
        # Each weight takes its own scales out of this.
        self._transforms = quantization.transforms if quantization else []
        matrices = tuple(f".{t.name}_{t.location}" for t in self._transforms)
        self.added = {
            key: tensor
            for key, tensor in tensors.items()
            if _ADDED.search(key) or key.rpartition(".")[0].endswith(matrices)
        }
        self._by_name = {canonical(key): tensor for key, tensor in self.added.items()}
        entries = [self._entry(t) for t in [t for k, t in tensors.items() if k not in self.added]]
        entries.sort(key=lambda entry: (_in_order(entry.name), not entry.quantized))
        self.entries: dict[str, Entry] = {}
        for entry in entries:  # a second tensor of one name is then extra
            name = canonical(entry.name)
            self.entries[entry.stored.key + "#" if name in self.entries else name] = entry

    @property
    def ties_head(self) -> bool | None:
        """None if the config does not say."""
        text_config = self.config.get("text_config")
        inner = text_config.get("tie_word_embeddings") if isinstance(text_config, dict) else None
        return self.config.get("tie_word_embeddings", inner)

    @property
    def has_attention_extras(self) -> bool:
        """Whether a server must scale or rotate queries, keys or values."""
        rotates = any(t.location in ("q_attn", "k_cache") for t in self._transforms)
        return rotates or any(re.search(r"\.(q|k|v|kv)_scale$", key) for key in self.added)

    def beside(self, module: str, *names: str) -> Stored | None:
        """The first of these tensors that the exporter has added to the module."""
        keys = (canonical(module + ("" if name[0] == "_" else ".") + name) for name in names)
        return next((self._by_name[key] for key in keys if key in self._by_name), None)

    def input_scale(self, entry: Entry) -> Stored | None:
        names = "input_scale", "input_global_scale", "activation_scale"
        return self.beside(entry.module, *names, "_input_scale", "_activation_scale")

    def cache_scale(self, attention: str, letter: str) -> Stored | None:
        """`letter` is q, k or v."""
        names = [f"{letter}_scale", f"{letter}_proj.{letter}_scale"]
        names += [] if letter == "q" else [f"{letter}_proj.output_scale", "kv_scale"]
        return self.beside(attention, *names)

    def transforms_at(
        self, module: str, location: str, size: int
    ) -> list[tuple[Transform, Stored]]:
        """Those that a server applies to `size` channels. Modules share a matrix of each size."""
        found = []
        for transform in self._transforms:
            if transform.location == location and any(map(transform.applies_to, _aliases(module))):
                shape = (transform.size or size,) * 2
                own = self.beside(module, f"{transform.name}_{location}.weight")
                name = re.compile(rf"\.{re.escape(transform.name)}_\w+\.weight$")
                shared = (
                    t for key, t in self.added.items() if t.shape == shape and name.search(key)
                )
                if not (stored := own or next(shared, None)) or stored.shape != shape:
                    key = f"{module}.{transform.name}_{location}.weight"
                    raise failure(Blame(key, "the matrix of a transform is missing"))
                found.append((transform, stored))
        return found

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not folder.is_dir():
            raise BadInput(f"{folder} is no folder. Give the one that holds config.json")
        config = read_object(folder / "config.json")
        quantization = read_quantization(folder, config)
        tensors, problems = read_tensors(folder)
        model = cls(tensors, config, quantization)
        model.problems += problems
        return model

    def _entry(self, stored: Stored) -> Entry:
        key, quantization = stored.key, self.quantization
        name = re.sub("_packed$|_blocks$", "", key)
        is_packed = stored.dtype != "U8" or name != key or key.endswith(("weight", "_proj"))
        quantized = stored.dtype in _ELEMENTS and is_packed and len(stored.shape) > 1
        entry = Entry(name if quantized else key, stored, quantized)
        by_expert = len(stored.shape) == 3 and "experts" in key
        entry.turned = by_expert and self.family.startswith(_TRANSPOSED)
        if self.family == "gpt2" and _CONV1D.search(key):
            entry.turned = not (quantization and quantization.method == "modelopt")
        if quantization is None:
            return entry
        entry.scheme = quantization.scheme_of(_aliases(entry.module))
        if quantized:
            entry.scales = self._take(entry, quantization.scale_suffixes)
            if entry.scheme and entry.scheme.kind == "nvfp4":
                entry.factor = self._take(entry, _FACTORS[quantization.method])
        return entry

    def _take(self, entry: Entry, suffixes: tuple[str, ...]) -> Stored | None:
        keys = [entry.name + suffix for suffix in suffixes]
        if found := next((key for key in keys if key in self.added), None):
            return self.added.pop(found)
        entry.missing.append(keys[0])
        return None


def _aliases(module: str) -> list[str]:
    """A config may name a module as another release of transformers does."""
    inner = ".".join(part for part in module.split(".") if part not in _WRAPPERS)
    prefixes = "", "model.", "model.language_model.", "language_model.model.", "language_model."
    names = [module, *(prefix + inner for prefix in prefixes)]
    return [
        *names,
        *(re.sub(r"(?<=experts)\..*", "", name) for name in names if "experts." in name),
    ]


def _in_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]
