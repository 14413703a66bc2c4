"""Transformer Engine's tensor dumps: the outputs of one layer step, one `torch.save` each.

A dump holds no inputs. They are drawn again from the seed in its name, on the kind of device that
saved it, since the generators of CPU and GPU differ.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.types import Storage

from bitproof import oracle
from bitproof.backends import Unsupported
from bitproof.errors import BadInput, CannotRun
from bitproof.formats import element_format
from bitproof.judge.arrays import to_numpy
from bitproof.judge.backend import BackendUnderTest
from bitproof.judge.check import Check
from bitproof.judge.gemm import skip_if_blind
from bitproof.judge.layer import Layer
from bitproof.judge.step import GEMMS, check_step
from bitproof.oracle import Array, QuantizedArray, bounds
from bitproof.oracle.limits import tolerance
from bitproof.oracle.modes import EMULATED, Mode
from bitproof.oracle.norm import Norm
from bitproof.oracle.operand import Operand
from bitproof.oracle.steps import Parameters, expected_step
from bitproof.recipes import RECIPES, Recipe
from bitproof.stored.golden.vectors import GEMM_BOUND, Implementation

_FORMAT = r"torch\.float8_(e4m3|e5m2)(?:fn)?"
_NAME = re.compile(
    r"(?P<tensor>y|dgrad|wgrad|bgrad|ln_out)_(?P<case>(?:(?P<norm>LayerNorm|RMSNorm)_)?"
    r"(?P<scaling>ScalingType\.\w+?|Unknown)_(?P<sizes>\d+_\d+_\d+)_(?P<seed>\d{1,20})_"
    rf"torch\.(?P<dtype>float32|bfloat16|float16)_{_FORMAT}_{_FORMAT}_{_FORMAT})\.pt"
)
_SCALINGS = {
    "ScalingType.PER_TENSOR": "current",
    "ScalingType.VECTOR_TILED_X_AND_G_BLOCK_TILED_W": "block",
}
_ANY_GPU = Mode("fast")  # a dump names neither its GPU nor its mode


@dataclass(frozen=True)
class Dump:
    name: str
    definition: Recipe
    inputs: dict[str, Array]
    norm: Norm | None
    expected: dict[str, Array]
    from_gpu: bool

    @property
    def recipe(self) -> str:
        return self.definition.name

    def judge(self, check: Check, implementation: Implementation) -> None:
        """The oracle judges the dump. A backend must match it, up to the order of its sums."""
        if not isinstance(implementation, BackendUnderTest):
            for name, estimate in self._estimates(self.expected).items():
                check.within(name, self.expected[name], estimate)
            if self.from_gpu:
                self._check_step(check, self.expected, dict.fromkeys(GEMMS, _ANY_GPU))
            return
        if implementation.recipe(self.definition) != self.definition:
            raise Unsupported(f"{implementation.name} documents another definition of this recipe")
        w, bias = self.inputs["w"], self.inputs.get("bias")
        layer = Layer(implementation, self.definition, w, bias, self.norm)
        got = layer.step(self.inputs["x"], self.inputs["dy"])
        modes = implementation.layer_modes(self.definition)
        if self.from_gpu or set(modes.values()) != {EMULATED}:
            self._check_step(check, got, modes, implementation.rounds_before_bias)
        else:
            for name, estimate in self._estimates(got).items():
                check.within(name, got[name], estimate)
        for name, theirs in self._estimates(self.expected).items():
            want = self.expected[name]
            sound = np.abs(want.astype(np.float64) - theirs.value) <= theirs.slack
            check.same_bits(f"{name} against the dump", np.where(sound, want, got[name]), want)
        equal = all(got[name].tobytes() == want.tobytes() for name, want in self.expected.items())
        check.notes["bitwise"] = "yes" if equal else "no"

    def _given(self) -> tuple[oracle.Linear, Array, Parameters, Array]:
        parameters = Parameters(self.inputs["w"], self.inputs.get("bias"), self.norm)
        return oracle.Linear(self.definition), self.inputs["x"], parameters, self.inputs["dy"]

    def _check_step(
        self, check: Check, step: dict[str, Array], modes: dict[str, Mode], rounds: bool = False
    ) -> None:
        names = list(self.expected)
        judged = check_step(
            check, *self._given(), step, modes=modes, rounds_before_bias=rounds, only=names
        )
        skip_if_blind(judged.values())

    def _estimates(self, step: dict[str, Array]) -> dict[str, bounds.Estimate]:
        product = _on_gpu if self.from_gpu else partial(bounds.product, relative_error=GEMM_BOUND)
        estimates = expected_step(*self._given(), step.get("ln_out"), product)
        return {name: estimates[name] for name in self.expected}


def _on_gpu(left: QuantizedArray, right: QuantizedArray) -> bounds.Estimate:
    return tolerance(Operand.of(left), Operand.of(right), _ANY_GPU, np.float32)


def read_dumps(files: list[Path]) -> list[Dump]:
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in files:
        if not (match := _NAME.fullmatch(file.name)):
            raise BadInput(f"{file} is not named like a Transformer Engine dump")
        groups[match["case"]][match["tensor"]] = file
    return [_dump(group) for _, group in sorted(groups.items())]


def _dump(files: dict[str, Path]) -> Dump:
    sample = next(iter(files.values()))
    match = _NAME.fullmatch(sample.name)
    assert match
    if match["scaling"] not in _SCALINGS:
        raise BadInput(f"{sample}: scaling {match['scaling']} names no recipe")
    batch, hidden, out = map(int, match["sizes"].split("_"))
    shapes = {"y": (batch, out), "dgrad": (batch, hidden), "wgrad": (out, hidden)}
    shapes |= {"ln_out": (batch, hidden)} if match["norm"] else {}
    for name in sorted(shapes.keys() - files.keys()):
        raise BadInput(f"{sample.parent} is partial: {name}_{match['case']}.pt is missing")
    dtype = getattr(torch, match["dtype"])
    expected = {}
    locations: set[str] = set()  # the devices that the tensors were saved from
    for name, file in sorted(files.items()):
        tensor = _load(file, locations)
        shape = shapes.get(name, (out,))
        if tensor.shape != shape or tensor.dtype not in (dtype, torch.float32):
            raise BadInput(f"{file} holds {tensor.dtype} {list(tensor.shape)}, not {list(shape)}")
        expected[name] = to_numpy(tensor.to(dtype))
    from_gpu = any(location.startswith("cuda") for location in locations)
    if from_gpu and not torch.cuda.is_available():
        raise CannotRun(f"{sample} was saved from a GPU, and its inputs can be drawn only on one")
    draw = partial(
        draw_like_transformer_engine,
        int(match["seed"]) % 2**64,
        (batch, hidden, out),
        dtype,
        device="cuda" if from_gpu else "cpu",
    )
    inputs = draw(with_bias="bgrad" in files)
    ones = np.ones(hidden, inputs["x"].dtype)
    norms = {"LayerNorm": Norm(ones, np.zeros_like(ones)), "RMSNorm": Norm(ones, None)}
    recipe = _recipe(_SCALINGS[match["scaling"]], match.groups()[-3:])
    dump = Dump(match["case"], recipe, inputs, norms.get(match["norm"]), expected, from_gpu)
    if "bgrad" not in files and _fits_better(dump, draw(with_bias=True)):
        raise BadInput(f"{sample.parent} is partial: bgrad_{match['case']}.pt is missing")
    return dump


def draw_like_transformer_engine(
    seed: int,
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    with_bias: bool,
    device: torch.device | str = "cpu",
) -> dict[str, Array]:
    """x, w, bias and dy, drawn as Transformer Engine's recipe tests draw them."""
    batch, hidden, out = sizes
    shapes = {"x": (batch, hidden), "w": (out, hidden), "bias": (out,), "dy": (batch, out)}
    generator = torch.Generator(device).manual_seed(seed)
    return {
        name: to_numpy(torch.randn(shape, generator=generator, dtype=dtype, device=device))
        for name, shape in shapes.items()
        if with_bias or name != "bias"
    }


def _fits_better(dump: Dump, with_bias: dict[str, Array]) -> bool:
    """Whether the dump's wgrad fits the inputs of a layer with a bias better than those without.

    Only the bgrad file says that a layer had a bias, and drawing a bias changes the later dy.
    """
    x = dump.expected.get("ln_out", dump.inputs["x"]).astype(np.float64)
    wgrad = dump.expected["wgrad"].astype(np.float64)
    without, biased = (
        np.linalg.norm(wgrad - inputs["dy"].astype(np.float64).T @ x)
        for inputs in (dump.inputs, with_bias)
    )
    return bool(2 * biased < without)


def _load(file: Path, locations: set[str]) -> torch.Tensor:
    def on_cpu(storage: Storage, location: str) -> Storage:
        locations.add(location)
        return storage

    try:
        tensor = torch.load(file, map_location=on_cpu, weights_only=True)
    except Exception as error:
        raise BadInput(f"{file} is truncated, or is not one saved tensor") from error
    if not isinstance(tensor, torch.Tensor):
        raise BadInput(f"{file} holds a {type(tensor).__name__}, not a tensor")
    return tensor


def _recipe(name: str, formats: tuple[str, ...]) -> Recipe:
    x, w, dy = (
        replace(spec, format=element_format(fmt))  # type: ignore[arg-type]
        for spec, fmt in zip(RECIPES[name].specs, formats, strict=True)
    )
    return Recipe(name, x, w, dy)
