"""Samples a linear layer's call: y, dgrad and wgrad, and the tensors that each is made from."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitproof.audit.capture import (
    graph,
    host,
    internals,
    linear,
    matrices,
    sampling,
    splits,
    suspects,
)
from bitproof.audit.capture.collectives import Size, size_of
from bitproof.audit.capture.gemms import Multiplication
from bitproof.audit.capture.internals import Node
from bitproof.audit.capture.linear import Linear
from bitproof.audit.capture.matrices import Matrix, Unreadable
from bitproof.audit.capture.passes import Passes
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.stacks import Split, dtensor, runtime, torchao, transformer_engine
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
    Summed,
    Term,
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
    boundary: splits.Boundary | None = None
    split: Split | None = None
    term: Term | None = None  # that a GEMM of the running pass has added to `main_grad`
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

    def entered(self, own: LayerCall, module: nn.Module, inputs: list[Tensor]) -> None:
        parameters = internals.own_parameters(module).values()
        if own.turn is None or not (
            internals.has_hooks(module) and any(map(is_dtensor, parameters))
        ):
            return
        own.boundary = splits.Boundary(self._emit, self._hook, own.layer.name, own.turn)
        own.boundary.entered(module, inputs)

    def forward(
        self, own: LayerCall, module: nn.Module, x: Tensor, outputs: list[Tensor], nodes: list[Node]
    ) -> None:
        name, y, weight = own.layer.name, outputs[0], own.linear.weight(module)
        fuses = name in self._fused or hasattr(weight, "main_grad")
        if own.turn is None and not fuses:
            self._missed |= {name: self._weights.step} if nodes else {}
            return None
        own.split = splits.split_of(module, weight)
        if own.split and own.boundary:
            own.boundary.left(x, y)
        try:
            inputs, result, copies = _operands(own, module, x, y, weight)
            if own.turn is not None:
                own.number = next(self._numbers)
                self._read_gathered(weight, copies[0])
                self._sample_y(own, module, inputs, copies[0], result, outputs, nodes)
        except Unreadable as error:
            return self._unread(own, str(error))
        own.gemms, own.moved = [], set()
        if not nodes:
            return None
        if own.turn is not None:
            self._keep_for_backward(own, module, inputs, weight, copies[1])
        has_all_tokens = inputs.shape[:-1] == result.shape[:-1]
        if not has_all_tokens and own.turn is not None and weight.requires_grad:
            reason = "its wgrad takes the tokens of other ranks too, so only that GEMM is judged"
            self._emit(Unread("kernel", "sequence parallelism", reason))
        if weight.requires_grad and (fuses or not own.layer.stock) and has_all_tokens:
            turn = self._weights.turn(self._weights.track(weight))
            lines = sampling.grids(tuple(weight.shape), turn)[0 if own.transposed else 1]
            own.grid_inputs = None if is_dtensor(weight) else _sources(_flat(inputs).t(), lines)
        deliver = partial(self._gradient, own, module, weight)
        sources: dict[str, Tensor | None] = {"dgrad": x, "wgrad": weight}
        if own.turn is not None and not (own.layer.stock or own.split) and len(outputs) == 1:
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
        bias = sampling.local(own.linear.bias(module))
        bias = bias if bias is not None and bias.shape == y.shape[-1:] else None
        if (peers := dtensor.summing(outputs[0])) and bias is not None:
            bias = bias / peers.size
        sums = bool(own.split and own.split.style == "row" and not peers)
        found = _Sampled(own, x, weight, y, sums=sums, bias=bias)
        result = LayerResult(
            own.layer,
            own.number,
            "y",
            source_of(found.left, found.rows),
            source_of(weight, found.columns),
            found.result,
            bias=None if bias is None else host.download(bias[found.columns]),
            bias_returned=len(outputs) > 1,
            steady=weight.read(sampling.lines_on(y.device, len(weight))),
            nonlinear=graph.not_linear(nodes),
            summed=found.summed,
        )
        self._send(own, result, found.places, (x, y))

    def _keep_for_backward(
        self, own: LayerCall, module: nn.Module, x: Tensor, weight: Tensor, columnwise: Matrix
    ) -> None:
        def keep(matrix: Matrix, recall: _Recall) -> _Kept:
            lines = suspects.blind(len(matrix), own.turn or 0, x.device)
            return _Kept(source_of(matrix, lines), lines, recall)

        def recall_weight() -> Matrix | None:
            copies = _weight_matrices(module, weight, transposed=own.transposed)
            return copies and copies[1]

        steady = columnwise.read(sampling.lines_on(x.device, len(columnwise)))
        own.kept = {
            "dgrad": replace(keep(columnwise, recall_weight), steady=steady),
            "wgrad": keep(matrices.of_tensor(_flat(x).t()), _recall_columns(x)),
        }

    def _gradient(
        self, own: LayerCall, module: nn.Module, weight: Tensor, role: Any, grad: Tensor | None
    ) -> None:
        values = sampling.local(grad)
        if role in ("dy", "end"):
            own.gemms, own.moved, own.term = [], set(), None
            own.dy = None if values is None or dtensor.summing(grad) else values
            own.dy_pass = internals.running_pass()
            if role == "dy" and own.differentiated:  # that graph adds terms that are not in dy
                own.dy = None
                self._emit(Unread("kernel", "second derivative", "it is seen only through GEMMs"))
            own.differentiated |= internals.run_records_graph()
        elif own.dy is None or not (
            own.dy_pass == internals.running_pass() or self._passes.is_continuing
        ):
            own.dy = None  # a gradient penalty reaches the last layer's weight, and not its y
        elif role == "bgrad":
            self._sample_bias_gradient(own, _flat(own.dy), values)
        elif role == "wgrad" and own.term:
            self._sample_term(own, own.term, weight, _flat(own.dy))
        elif role == "wgrad" and (grad is None or getattr(weight, "grad_added_to_main_grad", 0)):
            self._fused_gradient(own, weight, _flat(own.dy))
        elif role in own.kept and values is not None and (role == "wgrad" or not own.linear.normed):
            sums = role == "dgrad" and own.split and own.split.style == "column"
            with suppress(Unreadable):
                result = _flat(values).t() if role == "wgrad" and own.transposed else values
                self._sample_gradient(
                    own, role, result, sums=bool(sums and not dtensor.summing(grad))
                )

    def _sample_gradient(self, own: LayerCall, role: Role, result: Tensor, *, sums: bool) -> None:
        kept, dy = own.kept[role], own.dy
        assert dy is not None
        if own.split and own.split.style == "column":
            dy = _own_columns(dy, own.kept["dgrad"].source.rows.depth, own.split)
        left = dy if role == "dgrad" else _flat(dy).t()
        source, right = kept.source, kept.recall()
        if (left.shape[-1], result.shape[-1]) != (source.rows.depth, source.rows.length):
            raise Unreadable("DTensor has placed its operands in another way")
        if sums and right is None:
            raise Unreadable("its weight has been freed")
        found = _Sampled(own, left, right, result, sums=sums, kept=kept.lines)
        if right is not None:
            read = right.read(found.columns)
            source = replace(source, rows=read) if sums else replace(source, later=read)
        # Each gradient is that of the tensor that the other one is made from.
        other = None if own.split else own.kept["wgrad" if role == "dgrad" else "dgrad"].recall()
        differentiated = None
        if other and other.values.is_floating_point():
            differentiated = host.download(other.values[found.columns, found.rows[:, None]])
        event = LayerResult(
            own.layer,
            own.number,
            role,
            source_of(found.left, found.rows),
            source,
            found.result,
            steady=kept.steady,
            differentiated=differentiated,
            summed=found.summed,
        )
        self._send(own, event, found.places, (dy, result))

    def _sample_term(self, own: LayerCall, term: Term, weight: Tensor, dy: Tensor) -> None:
        """A GEMM has added wgrad to `main_grad`. What it added is known on the weight's sample."""
        if own.turn is None or own.transposed or not (own.grid_inputs and term.values):
            return
        if dy.shape[1] != term.weight.shape[0]:
            return
        turn = self._weights.turn(self._weights.track(weight))
        rows, columns = (
            host.upload(lines[1], dy.device)
            for lines in sampling.grids(term.weight.shape, turn)[:2]
        )
        event = LayerResult(
            own.layer,
            own.number,
            "wgrad",
            source_of(matrices.of_tensor(dy.t()), rows),
            own.grid_inputs[1],
            term.values.values[1],
            bias=term.before.values[1] if term.before else None,
        )
        self._send(own, event, _Places(rows, columns, dy.shape[1]), ())

    def _sample_bias_gradient(self, own: LayerCall, dy: Tensor, result: Tensor | None) -> None:
        if result is not None and result.shape == dy.shape[1:] and not own.moved:
            wide = torch.promote_types(dy.dtype, torch.float32)
            sums = result, dy.sum(0, dtype=wide), torch.linalg.vector_norm(dy, dim=0, dtype=wide)
            self._emit(BiasGradient(own.layer, own.number, *map(host.download, sums)))

    def _fused_gradient(self, own: LayerCall, weight: Tensor, dy: Tensor) -> None:
        """No GEMM was seen to add wgrad to `main_grad`, so it is estimated from x and dy."""
        name = own.layer.name
        self._fused.add(name)
        turn = self._weights.turn(self._weights.track(weight))
        rows, columns, held = sampling.grids(tuple(weight.shape), turn)
        sides = None
        if own.grid_inputs and self._missed.get(name) != self._weights.step:
            gradients = _sources(dy.t(), columns if own.transposed else rows)
            pair = (own.grid_inputs, gradients) if own.transposed else (gradients, own.grid_inputs)
            sides = tuple(zip(*pair, strict=True))
        self._passes.add_fused(weight, sides, held)

    def _send(
        self,
        own: LayerCall,
        result: LayerResult,
        places: "_Places",
        movable: tuple[Tensor, ...],
    ) -> None:
        """Add the same rows of the operands of each GEMM that could have made the result."""
        rows, columns = places.rows, places.columns
        lengths = places.length, result.right.rows.length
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
        if codes.values.is_floating_point() or is_dtensor(weight):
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


class _Places(NamedTuple):
    """Where a result was sampled, in the GEMM that made it."""

    rows: Tensor
    columns: Tensor
    length: int  # of that GEMM's left side


class _Sampled:
    """Chooses the rows of the two sides of `result = left @ right^T`, and reads the result there.

    Under sequence parallelism, either `left` or `result` has only this rank's tokens. If the ranks
    add their products up, that is `sums`. `kept` are the rows of `right` that were read earlier.
    """

    def __init__(
        self,
        own: LayerCall,
        left: Tensor,
        right: Matrix | None,
        result: Tensor,
        *,
        sums: bool,
        bias: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> None:
        turn, peers = own.turn or 0, own.split and own.split.peers
        self.left = matrices.of_tensor(_flat(left))
        self.summed: Summed | None = None
        if sums and peers:
            lines = splits.Lines(left, result, peers, turn)
            self.rows, self.columns, self.summed = lines.rows, lines.columns, lines.summed
            self.result = lines.of_total(result)
            self.places = _Places(self.rows, self.columns, len(self.left))
            return
        whole, tokens = _flat(result), None
        if left.shape[:-1] != result.shape[:-1]:
            tokens = host.upload(splits.own_rows(result, left, peers), result.device)
        values = whole if tokens is None else whole[tokens]
        if right is None:
            assert kept is not None
            rows, columns = suspects.blind(len(self.left), turn, left.device), kept
        else:
            added = None if bias is None else bias.expand_as(values)
            rows, columns = suspects.lines(self.left, right, values, turn, added=added)
            if kept is not None:
                guided = columns[-suspects.GUIDED :] if len(right) > sampling.SIDE else columns[:0]
                columns = torch.cat([kept, guided])
        self.rows, self.columns = rows, columns
        self.result = host.download(values[rows[:, None], columns])
        self.places = _Places(rows if tokens is None else tokens[rows], columns, len(whole))


def _operands(
    own: LayerCall, module: nn.Module, x: Tensor, y: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, tuple[Matrix, Matrix]]:
    """This rank's input of the GEMM, its output, and its weight as [out, in] and as [in, out]."""
    inputs, result = sampling.local(x), sampling.local(y)
    if inputs is None or result is None or dtensor.summing(x):
        raise Unreadable("its tensors cannot be read")
    shape = (internals.local_tensor(weight) if is_dtensor(weight) else weight).shape
    if own.split and own.split.style == "column" and len(shape) == 2:
        result = _own_columns(result, shape[0], own.split)
    sizes = (*result.shape[-1:], *inputs.shape[-1:])
    has_other_tokens = inputs.shape[:-1] != result.shape[:-1] and not own.split
    if has_other_tokens or shape not in (sizes, sizes[::-1])[: 1 if own.split else 2]:
        raise Unreadable("its input and output do not fit a linear map by its matrix")
    own.transposed = shape != sizes or linear.is_transposed(module)
    if (copies := _weight_matrices(module, weight, transposed=own.transposed)) is None:
        raise Unreadable("its weight is of a kind that cannot be read")
    return _normalized(module, inputs) if own.linear.normed else inputs, result, copies


def _own_columns(y: Tensor, width: int, split: Split) -> Tensor:
    """A column-parallel layer may gather its output."""
    is_gathered = y.shape[-1] == width * split.peers.size
    return y.narrow(-1, width * split.peers.index, width) if is_gathered else y


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight_matrices(
    module: nn.Module, weight: Tensor, *, transposed: bool
) -> tuple[Matrix, Matrix] | None:
    """The weight as [out, in], and as [in, out]."""
    if transformer_engine.is_quantized(weight):
        with suppress(Unreadable):
            rowwise = transformer_engine.matrix_of(weight)
            return rowwise, transformer_engine.matrix_of(weight, columnwise=True)
    weight = internals.local_tensor(weight) if is_dtensor(weight) else weight
    if (values := sampling.plain(weight)) is not None and values.ndim == 2:
        copies = matrices.of_tensor(values), matrices.of_tensor(values.t())
        return copies[::-1] if transposed else copies
    return runtime.gathered(module, weight) or torchao.matrices_of(weight)


def source_of(matrix: Matrix, lines: Tensor) -> Source:
    size = None
    if (values := matrix.values).is_floating_point():
        values = values.t() if values.stride(0) == 1 else values  # in the order of its memory
        amax = torch.stack(values.aminmax()).abs().max()
        wide = torch.promote_types(values.dtype, torch.float32)
        rms = torch.linalg.vector_norm(values, dtype=wide) / values.numel() ** 0.5
        size = host.download(torch.stack([amax, rms]))
    return Source(matrix.read(lines), size)


def _sources(values: Tensor, grids: Array) -> list[Source]:
    matrix = matrices.of_tensor(values)
    first, second = (host.upload(lines, values.device) for lines in grids)
    source = source_of(matrix, first)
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
