"""Knows torch's GEMM operators, and samples their operands and results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from bitproof.audit.capture import host, internals, matrices, sampling, suspects
from bitproof.audit.capture.matrices import Matrix, Unreadable
from bitproof.audit.events import Product
from bitproof.devices import SIMULATED_GPUS, compute_capability, simulated_gpu
from bitproof.formats import ELEMENT_FORMATS
from bitproof.oracle.modes import EMULATED, Mode
from bitproof.recipes import Spec, spec_from_key

OWN = "bitproof::gemm"  # it is defined once the run imports `OWN_MODULE`
OWN_MODULE = "bitproof.quant.ops"
# For each operator, the names of its two operands and of what it adds.
_ARGUMENTS = {
    "aten::mm": ("self", "mat2", ""),
    "aten::bmm": ("self", "mat2", ""),
    "aten::addmm": ("mat1", "mat2", "self"),
    "aten::addmm_": ("mat1", "mat2", "self"),
    "aten::baddbmm": ("batch1", "batch2", "self"),
    "aten::baddbmm_": ("batch1", "batch2", "self"),
    "aten::_int_mm": ("self", "mat2", ""),
    "aten::_scaled_mm": ("self", "mat2", "bias"),
    "aten::_scaled_mm_v2": ("self", "mat2", "bias"),
    "aten::_grouped_mm": ("self", "mat2", "bias"),
    "aten::_scaled_grouped_mm": ("self", "mat2", "bias"),
    "aten::_scaled_grouped_mm_v2": ("self", "mat2", "bias"),
    OWN: ("left", "right", "bias"),
}
TORCHS = [name for name in _ARGUMENTS if name != OWN]
_READABLE = {"fp64", "fp32", "bf16", "fp16", "int8", *ELEMENT_FORMATS}
_ALL = slice(None)
_Pick = Callable[[Tensor], Tensor]  # takes one product's part out of a tensor of the whole call


@dataclass(frozen=True)
class _Piece:
    """One matrix product of a call."""

    left: Matrix
    right: Matrix
    of_result: _Pick = lambda whole: whole
    group: int | None = None


class Multiplication:
    """One call of a GEMM operator, as `left @ right^T`."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.name = name.partition("::")[2]
        self.given = given
        left, right, added = (given.get(argument) for argument in _ARGUMENTS[name])
        self.alpha, self.beta = given.get("alpha", 1), given.get("beta", 1)
        self.added: Tensor | None = added if self.beta else None
        self.target: Tensor | None = self.added if name.endswith("_") else given.get("out")
        self.specs: list[Spec] = []
        if name == OWN:
            self.specs = [spec_from_key(given[key]) for key in ("left_key", "right_key")]
            self.operands: tuple[Tensor, ...] = left[0], right[0]  # type: ignore[index]
            self.elements = tuple(spec.format.name for spec in self.specs)
        else:
            self.operands = left, right  # type: ignore[assignment]
            self.elements = tuple(sampling.element_of(t.dtype) for t in self.operands)
        # torch itself refuses any other call, once it gets to the kernel.
        dimensions = (2, 3) if "grouped" in name else (3,) if "bmm" in name else (2,)
        self.is_plain = all(
            sampling.has_memory(t) and t.ndim in dimensions and t.device == self.device
            for t in self.operands
        )
        if self.is_plain and not self.specs:
            self.operands = self.operands[0], self.operands[1].transpose(-1, -2)

    @property
    def device(self) -> torch.device:
        return self.operands[0].device

    @property
    def is_single(self) -> bool:
        return all(operand.ndim == 2 for operand in self.operands) and "grouped" not in self.name

    @property
    def depth(self) -> int:
        packed = 2 if self.elements[0] == "e2m1" else 1
        return self.given.get("depth", self.operands[0].shape[-1] * packed)

    @property
    def accumulates(self) -> bool:
        """Whether it adds to what it overwrites."""
        added, target = self.added, self.target
        return added is not None and target is not None and _overlap(target, added)

    @property
    def flops(self) -> int:
        a, b = self.operands
        batch = len(a) if a.ndim == b.ndim == 3 else 1
        return 2 * batch * a.shape[-2] * b.shape[-2] * self.depth

    @property
    def mode(self) -> Mode:
        """The arithmetic that this call asks for, on its device."""
        device = self.device
        narrow = self.operands[0].itemsize == 1
        if self.specs:
            from bitproof.quant import native

            if not native.supports(self.specs[0], self.specs[1], device):
                return EMULATED if device.type == "cpu" else Mode("emulated", _gpu(device))
        if self.operands[0].itemsize > 2:
            return EMULATED
        if device.type == "cpu" and not (narrow and simulated_gpu(device)):
            return EMULATED
        fast = self.given.get("use_fast_accum") or self.given.get("fast")
        return Mode("fast" if fast else "promoted", _gpu(device), reduced_split=not narrow)

    @property
    def float32_as(self) -> str | None:
        """What torch has been allowed to round float32 operands to."""
        backend = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        precision = backend.matmul.fp32_precision if self.elements[0] == "fp32" else "none"
        return None if precision in ("none", "ieee") else precision

    def matrices(self) -> tuple[Matrix, Matrix]:
        """The two sides of a single product."""
        if self.specs:
            left, right = (
                matrices.of_runtime(self.given[side], spec, self.depth)
                for side, spec in zip(("left", "right"), self.specs, strict=True)
            )
            return left, right
        return self._scaled(self.operands[0], self.operands[1], lambda side, scale: scale)

    def sample(self, turn: int, offsets: "Offsets", *, steady: bool) -> Callable[[Tensor], Any]:
        """Call this before the operator, and what it returns on the result. That gives products."""
        if unknown := set(self.elements) - _READABLE:
            raise Unreadable(f"it multiplies {unknown.pop()}")
        if self.added is not None and "grouped" in self.name and not self.is_single:
            raise Unreadable("it is grouped, and has a bias")
        earlier = None
        if self.accumulates and self.added is not None and (target := self.target) is not None:
            # A copy of all that the call overwrites could be large, so nothing guides the sample.
            shapes = (operand.shape[-2] for operand in self.operands)
            rows, columns = (suspects.blind(length, turn, self.device) for length in shapes)
            whole = self.added.expand(target.shape)
            earlier = rows, columns, whole.index_select(-2, rows).index_select(-1, columns)

        def read(result: Tensor) -> list[Product]:
            if result.itemsize == 1:
                raise Unreadable("its result is FP8")
            pieces = self._pieces(result, turn, offsets) if result.numel() else ()
            return [
                self._read(piece, result, turn, earlier, steady=steady)
                for piece in pieces
                if len(piece.left) and len(piece.right)
            ]

        return read

    def _read(
        self,
        piece: _Piece,
        whole: Tensor,
        turn: int,
        earlier: tuple[Tensor, Tensor, Tensor] | None,
        *,
        steady: bool,
    ) -> Product:
        left, right, result = piece.left, piece.right, piece.of_result(whole)
        added: Tensor | None
        if earlier:
            rows, columns, added = earlier[0], earlier[1], piece.of_result(earlier[2])
        else:
            added = None if self.added is None else piece.of_result(self.added.expand_as(whole))
            factors = self.alpha, self.beta
            rows, columns = suspects.lines(left, right, result, turn, added=added, factors=factors)
            added = None if added is None else added[rows[:, None], columns]
        return Product(
            left.read(rows),
            right.read(columns),
            host.download(result[rows[:, None], columns]),
            (host.download(rows), host.download(columns)),
            None if added is None else host.download(added),
            piece.group,
            tuple(
                (side.read(sampling.lines_on(side.device, len(side))), sampling.lines(side.depth))
                for side in ((left, right) if steady else ())
            ),
        )

    def _pieces(self, result: Tensor, turn: int, offsets: "Offsets") -> Iterator[_Piece]:
        a, b = self.operands
        if self.is_single:
            yield _Piece(*self.matrices())
        elif (ends := self.given.get("offs")) is not None:
            for group, span in enumerate(slice(*pair) for pair in pairwise(offsets.read(ends))):
                if a.ndim == b.ndim:  # the groups lie along K, as in wgrad
                    yield self._group(group, (_ALL, span), (_ALL, span), (group,))
                elif a.ndim == 2:
                    yield self._group(group, (span,), (group,), (span,))
                else:
                    yield self._group(group, (group,), (span,), (_ALL, span))
        elif "grouped" in self.name:
            yield from (self._group(i, (i,), (i,), (i,)) for i in range(len(a)))
        else:
            moving = int(sampling.lines(len(a), 1, turn)[0])
            yield self._group(moving, (moving,), (moving,), (moving,))
            if len(a) > 1:
                at = suspects.batch(a, b, result, turn)
                left, right = (matrices.of_tensor(side.index_select(0, at)[0]) for side in (a, b))
                yield _Piece(left, right, lambda whole: whole.index_select(0, at)[0])

    def _group(self, group: int, *places: tuple[Any, ...]) -> _Piece:
        """`places` say where it lies in the left operand, in the right one and in the result."""

        def own_scale(side: int, scale: Tensor) -> Tensor:
            if scale.dtype != torch.float32:
                raise Unreadable("it is grouped, and has block scales")
            if len(places[side]) == 2:
                return scale.view(-1, len(self.operands[side]))[group]
            return scale[places[side]]

        a, b = (operand[at] for operand, at in zip(self.operands, places, strict=False))
        return _Piece(*self._scaled(a, b, own_scale), lambda whole: whole[places[2]], group)

    def _scaled(
        self, a: Tensor, b: Tensor, pick: Callable[[int, Tensor], Tensor]
    ) -> tuple[Matrix, Matrix]:
        sides = [matrices.of_tensor(a), matrices.of_tensor(b)]
        if self.given.get("scale_a") is None:
            return sides[0], sides[1]
        given = (self.given[f"scale_{name}"] for name in "ab")
        levels = [list(scale) if isinstance(scale, list | tuple) else [scale] for scale in given]
        scales = [pick(side, own[0]) for side, own in enumerate(levels)]
        blocked = any(map(matrices.is_blocked, sides, scales))
        for side, name in enumerate("ab"):
            swizzles = self.given.get(f"swizzle_{name}")
            swizzled = bool(swizzles[0]) if swizzles else bool(compute_capability(self.device))
            matrix = matrices.with_scale(
                sides[side], scales[side], blocked=blocked, swizzled=swizzled
            )
            per_tensor = levels[side][1:]
            sides[side] = replace(matrix, scale=per_tensor[0].flatten()) if per_tensor else matrix
        return sides[0], sides[1]


class ExtensionGemm(Multiplication):
    """One product of a compiled extension: `alpha * left @ right^T + beta * out + bias`."""

    def __init__(
        self,
        name: str,
        left: Matrix,
        right: Matrix,
        out: Any,
        *,
        bias: Tensor | None = None,
        beta: float = 0,
        alpha: float = 1,
        fast: bool = False,
        group: int | None = None,
    ) -> None:
        if beta and bias is not None:
            raise Unreadable("it has a bias, and also adds to its output")
        self.name, self.specs, self.is_plain = name, [], True
        self.given = {"depth": left.depth, "fast": fast}
        self.operands, self.elements = (left.values, right.values), (left.element, right.element)
        self.target = None if (out := sampling.plain(out)) is None else out.flatten(0, -2)
        self.added = self.target if beta else sampling.plain(bias)
        self.alpha, self.beta = alpha, beta or 1
        self._piece = _Piece(left, right, group=group)

    @property
    def is_single(self) -> bool:
        return True

    @property
    def float32_as(self) -> str | None:
        """Transformer Engine asks cuBLAS for TF32, whatever torch's setting is."""
        return "tf32" if self.device.type == "cuda" and self.elements[0] == "fp32" else None

    def matrices(self) -> tuple[Matrix, Matrix]:
        return self._piece.left, self._piece.right

    def _pieces(self, result: Tensor, turn: int, offsets: "Offsets") -> Iterator[_Piece]:
        yield self._piece


class Offsets:
    """Reads where the groups of a grouped GEMM end. That waits for the device, once per tensor."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[Tensor, list[int]]] = {}

    def read(self, ends: Tensor) -> list[int]:
        key = ends.data_ptr(), internals.version_of(ends)
        if key not in self._known:
            copy = host.download(ends)
            host.wait()
            self._known[key] = ends, [0, *copy.tolist()]  # while it is kept, its address is its own
        return self._known[key][1]


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _gpu(device: torch.device) -> str | None:
    """The modelled GPU that has this one's tensor cores. None stands for any of them."""
    capability = compute_capability(device)
    return next((name for name, known in SIMULATED_GPUS.items() if known == capability), None)
