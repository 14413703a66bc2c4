"""Samples a linear layer's call: y, dgrad and wgrad, and the tensors that each is made from."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.audit.capture import graph, host, internals, linear, matrices, sampling, suspects
from bitproof.audit.capture.collectives import Size, size_of
from bitproof.audit.capture.gemms import Multiplication
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.linear import Linear
from bitproof.audit.capture.matrices import Matrix, Unreadable
from bitproof.audit.capture.passes import Passes
from bitproof.audit.capture.stacks import runtime, torchao, transformer_engine
from bitproof.audit.capture.weights import Weights
from bitproof.audit.events import (
    Array,
    BiasGradient,
    Candidate,
    Event,
    Gathered,
    Layer,
    LayerResult,
    Role,
    Rows,
    Source,
    Unread,
)

_SMALL = 2**20  # bytes. A larger activation is not kept alive for the backward pass
_CANDIDATES = 4  # GEMMs of one pass of a call
_Recall = Callable[[], Matrix | None]


@dataclass(frozen=True)
class _Kept:
    """The right side of a backward product: x or the weight, transposed."""

    source: Source  # as the forward pass saw it
    lines: Tensor
    recall: _Recall  # the whole matrix, if the run still has it
    steady: Rows | None = None  # the weight's rows that are the same in every step


@dataclass(eq=False)
class LayerCall:
    layer: Layer
    linear: Linear
    turn: int | None  # None if this call is not sampled
    number: int = 0
    gemms: list[Multiplication] = field(default_factory=list)  # of the pass that is running
    moved: set[Size] = field(default_factory=set)  # by that pass's collectives
    transposed: bool = False  # the weight is stored as [in, out]
    kept: dict[Role, _Kept] = field(default_factory=dict)
    dy: Tensor | None = None
    dy_pass: int = -1  # the backward pass that made it
    grid_inputs: list[Source] | None = None  # columns of x, for the weight's own sample
    differentiated: bool = False  # a backward pass has built a graph of its own on this call

    def multiplied(self, gemm: Multiplication) -> None:
        running = self.dy is not None or not self.kept
        if self.turn is not None and running and len(self.gemms) < _CANDIDATES:
            self.gemms.append(gemm)


class Layers:
    def __init__(
        self, emit: Callable[[Event], None], hook: graph.Hook, weights: Weights, passes: Passes
    ) -> None:
        self._emit = emit
        self._hook = hook
        self._weights = weights
        self._passes = passes
        self._numbers = count()
        self._fused: set[str] = set()  # layers that have given autograd no weight gradient
        self._missed: dict[str, int] = {}  # the last step in which a call of each had no hooks

    def forward(
        self, own: LayerCall, module: nn.Module, x: Tensor, outputs: list[Tensor], nodes: list[Node]
    ) -> None:
        name, y = own.layer.name, outputs[0]
        weight = own.linear.weight(module)
        fuses = name in self._fused or hasattr(weight, "main_grad")
        if own.turn is None and not fuses:
            self._missed |= {name: self._weights.step} if nodes else {}
            return None
        inputs, result = sampling.plain(x), sampling.plain(y)
        sizes = (*y.shape[-1:], *x.shape[-1:])
        if inputs is None or result is None or transformer_engine.is_split(module):
            return self._unread(own, "it is split over ranks, or its tensors cannot be read")
        if x.shape[:-1] != y.shape[:-1] or weight.shape not in (sizes, sizes[::-1]):
            return self._unread(own, "its input and output do not fit a linear map by its matrix")
        own.transposed = weight.shape != sizes or linear.is_transposed(module)
        if (copies := _weight_matrices(module, weight, transposed=own.transposed)) is None:
            return self._unread(own, "its weight is of a kind that cannot be read")
        inputs = _normalized(module, inputs) if own.linear.normed else inputs
        if own.turn is not None:
            own.number = next(self._numbers)
            self._read_gathered(weight, copies[0])
            self._sample_y(own, module, _flat(inputs), copies[0], _flat(result), outputs, nodes)
        own.gemms, own.moved = [], set()
        if not nodes:
            return None
        if own.turn is not None:
            self._keep_for_backward(own, module, inputs, weight, copies[1])
        if weight.requires_grad and (fuses or not own.layer.stock):
            turn = self._weights.turn(self._weights.track(weight))
            lines = sampling.grids(tuple(weight.shape), turn)[0 if own.transposed else 1]
            own.grid_inputs = _sources(module, "x", _flat(inputs).t(), lines)
        deliver = partial(self._gradient, own, module, weight)
        sources: dict[str, Tensor | None] = {"dgrad": x, "wgrad": weight}
        if own.turn is not None and not own.layer.stock and len(outputs) == 1:
            sources["bgrad"] = own.linear.bias(module)
        return graph.hook_gradients(nodes, y, sources, deliver, self._hook)

    def _unread(self, own: LayerCall, reason: str) -> None:
        own.turn, own.gemms = None, []
        self._emit(Unread("layer", own.layer.name, reason))

    def _sample_y(
        self,
        own: LayerCall,
        module: nn.Module,
        x: Tensor,
        weight: Matrix,
        y: Tensor,
        outputs: list[Tensor],
        nodes: list[Node],
    ) -> None:
        left = matrices.of_tensor(x)
        bias = sampling.plain(own.linear.bias(module))
        bias = bias if bias is not None and bias.shape == y.shape[1:] else None
        added = None if bias is None else bias.expand_as(y)
        rows, columns = suspects.lines(left, weight, y, own.turn or 0, added=added)
        result = LayerResult(
            own.layer,
            own.number,
            "y",
            _source(module, "x", left, rows),
            _source(module, "w", weight, columns),
            host.download(y[rows[:, None], columns]),
            bias=None if bias is None else host.download(bias[columns]),
            bias_returned=len(outputs) > 1,
            steady=weight.read(sampling.lines_on(y.device, len(weight))),
            nonlinear=graph.not_linear(nodes),
        )
        self._send(own, result, (rows, columns), (x, y))

    def _keep_for_backward(
        self, own: LayerCall, module: nn.Module, x: Tensor, weight: Tensor, columnwise: Matrix
    ) -> None:
        def keep(tensor: str, matrix: Matrix, recall: _Recall) -> _Kept:
            lines = suspects.blind(len(matrix), own.turn or 0, x.device)
            return _Kept(_source(module, tensor, matrix, lines), lines, recall)

        def recall_weight() -> Matrix | None:
            copies = _weight_matrices(module, weight, transposed=own.transposed)
            return copies and copies[1]

        steady = columnwise.read(sampling.lines_on(x.device, len(columnwise)))
        own.kept = {
            "dgrad": replace(keep("w", columnwise, recall_weight), steady=steady),
            "wgrad": keep("x", matrices.of_tensor(_flat(x).t()), _recall_columns(x)),
        }

    def _gradient(
        self, own: LayerCall, module: nn.Module, weight: Tensor, role: Any, grad: Tensor | None
    ) -> None:
        if role in ("dy", "end"):
            own.gemms, own.moved = [], set()
            values = sampling.plain(grad)
            own.dy, own.dy_pass = (
                None if values is None else _flat(values),
                internals.running_pass(),
            )
            if role == "dy" and own.differentiated:  # that graph adds terms that are not in dy
                own.dy = None
                self._emit(Unread("kernel", "second derivative", "it is seen only through GEMMs"))
            own.differentiated |= internals.run_records_graph()
        elif own.dy is None or own.dy_pass != internals.running_pass():
            own.dy = None  # a gradient penalty reaches the last layer's weight, and not its y
        elif role == "bgrad":
            self._sample_bias_gradient(own, own.dy, sampling.plain(grad))
        elif role == "wgrad" and (grad is None or getattr(weight, "grad_added_to_main_grad", 0)):
            self._fused_gradient(own, module, weight, own.dy)
        elif role == "dgrad" and own.linear.normed:
            return
        elif role in own.kept and (values := sampling.plain(grad)) is not None:
            result = _flat(values).t() if role == "wgrad" and own.transposed else _flat(values)
            self._sample_gradient(own, module, role, own.dy, result)

    def _sample_gradient(
        self, own: LayerCall, module: nn.Module, role: Role, dy: Tensor, result: Tensor
    ) -> None:
        kept = own.kept[role]
        left = matrices.of_tensor(dy if role == "dgrad" else dy.t())
        source, turn = kept.source, own.turn or 0
        if (right := kept.recall()) is None:
            rows, columns = suspects.blind(len(left), turn, dy.device), kept.lines
        else:
            rows, guided = suspects.lines(left, right, result, turn)
            more = guided[-suspects.GUIDED :] if len(right) > sampling.SIDE else guided[:0]
            columns = torch.cat([kept.lines, more])
            source = replace(source, later=right.read(columns))
        # Each gradient is that of the tensor that the other one is made from.
        other = own.kept["wgrad" if role == "dgrad" else "dgrad"].recall()
        has_floats = other is not None and other.values.is_floating_point()
        found = LayerResult(
            own.layer,
            own.number,
            role,
            _source(module, "dy", left, rows),
            source,
            host.download(result[rows[:, None], columns]),
            steady=kept.steady,
            differentiated=(
                host.download(other.values[columns, rows[:, None]])
                if other and has_floats
                else None
            ),
        )
        self._send(own, found, (rows, columns), (dy, result))

    def _sample_bias_gradient(self, own: LayerCall, dy: Tensor, result: Tensor | None) -> None:
        if result is not None and result.shape == dy.shape[1:] and not own.moved:
            wide = torch.promote_types(dy.dtype, torch.float32)
            sums = result, dy.sum(0, dtype=wide), torch.linalg.vector_norm(dy, dim=0, dtype=wide)
            self._emit(BiasGradient(own.layer, own.number, *map(host.download, sums)))

    def _fused_gradient(
        self, own: LayerCall, module: nn.Module, weight: Tensor, dy: Tensor
    ) -> None:
        name = own.layer.name
        self._fused.add(name)
        turn = self._weights.turn(self._weights.track(weight))
        rows, columns, held = sampling.grids(tuple(weight.shape), turn)
        sides = None
        if own.grid_inputs and self._missed.get(name) != self._weights.step:
            gradients = _sources(module, "dy", dy.t(), columns if own.transposed else rows)
            pair = (own.grid_inputs, gradients) if own.transposed else (gradients, own.grid_inputs)
            sides = tuple(zip(*pair, strict=True))
        self._passes.add_fused(weight, sides, held)

    def _send(
        self,
        own: LayerCall,
        result: LayerResult,
        places: tuple[Tensor, Tensor],
        movable: tuple[Tensor, Tensor],
    ) -> None:
        """Add the same rows of the operands of each GEMM that could have made the result."""
        rows, columns = places
        lengths = result.left.rows.length, result.right.rows.length
        candidates, others = [], []
        for gemm in own.gemms:
            try:
                sides = list(gemm.matrices()) if gemm.is_single else []
            except Unreadable:
                continue
            fitting = [pair for pair in (sides, sides[::-1]) if tuple(map(len, pair)) == lengths]
            for left, right in fitting:
                steady = result.steady and right.read(sampling.lines_on(rows.device, len(right)))
                candidates.append(
                    Candidate(left.read(rows), right.read(columns), gemm.mode, steady)
                )
            if not fitting and result.role == "y":
                others += [m.read(sampling.lines_on(m.device, len(m))) for m in sides]
        exchanged = any(size_of(tensor.shape) in own.moved for tensor in movable)
        self._emit(
            replace(
                result,
                candidates=tuple(candidates),
                other_operands=tuple(others),
                exchanged=exchanged,
            )
        )

    def _read_gathered(self, weight: Tensor, codes: Matrix) -> None:
        if codes.values.is_floating_point():
            return
        tracked = self._weights.track(weight)
        if tracked.tensor is weight:
            return
        parts = torchao.gathered(weight)
        gathered = Gathered(
            self._weights.layout(tracked),
            codes.read(sampling.lines_on(codes.device, len(codes))),
            sampling.lines(codes.depth),
            sampling.sample(tracked.tensor),
            host.numpy_dtype(weight.dtype),
            parts and host.download(parts[1]),
        )
        self._emit(gathered)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight_matrices(
    module: nn.Module, weight: Tensor, *, transposed: bool
) -> tuple[Matrix, Matrix] | None:
    """The weight as [out, in], and as [in, out]."""
    if (values := sampling.plain(weight)) is not None:
        copies = matrices.of_tensor(values), matrices.of_tensor(values.t())
        return copies[::-1] if transposed else copies
    return runtime.gathered(module, weight) or torchao.matrices_of(weight)


def _source(module: nn.Module, tensor: str, matrix: Matrix, lines: Tensor) -> Source:
    """`tensor` is x, w or dy."""
    size = None
    if (values := matrix.values).is_floating_point():
        values = values.t() if values.stride(0) == 1 else values  # in the order of its memory
        amax = torch.stack(values.aminmax()).abs().max()
        wide = torch.promote_types(values.dtype, torch.float32)
        rms = torch.linalg.vector_norm(values, dtype=wide) / values.numel() ** 0.5
        size = host.download(torch.stack([amax, rms]))
    return Source(matrix.read(lines), size, *transformer_engine.rounding(module, tensor))


def _sources(module: nn.Module, tensor: str, values: Tensor, grids: Array) -> list[Source]:
    matrix = matrices.of_tensor(values)
    first, second = (host.upload(lines, values.device) for lines in grids)
    source = _source(module, tensor, matrix, first)
    return [source, replace(source, rows=matrix.read(second))]


def _recall_columns(x: Tensor) -> _Recall:
    """It gives x^T for as long as autograd, or anything else of the run's, keeps x."""
    if x.untyped_storage().nbytes() <= _SMALL:
        return lambda: matrices.of_tensor(_flat(x).t()) if sampling.has_memory(x) else None
    memory, size = weakref.ref(x.untyped_storage()), x.untyped_storage().nbytes()
    empty, view = x.new_empty(0), (x.storage_offset(), x.shape, x.stride())

    def recall() -> Matrix | None:
        if (storage := memory()) is None or storage.nbytes() != size:
            return None
        return matrices.of_tensor(_flat(empty.new_empty(0).set_(storage, *view)).t())

    return recall


def _normalized(module: Any, x: Tensor) -> Tensor:
    """What the GEMM of a LayerNormLinear takes as its input."""
    gamma, beta = (sampling.plain(getattr(module, name, None)) for name in linear.NORM)
    assert gamma is not None
    gamma = gamma.float() + bool(module.zero_centered_gamma)
    if module.normalization == "RMSNorm":
        return F.rms_norm(x.float(), gamma.shape, gamma, module.eps)
    beta = None if beta is None else beta.float()
    return F.layer_norm(x.float(), gamma.shape, gamma, beta, module.eps)
