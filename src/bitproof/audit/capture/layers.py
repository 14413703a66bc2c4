"""Samples a linear layer's call: y, dgrad and wgrad, and the tensors that each is made from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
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
from bitproof.audit.capture.operands import (
    Places,
    Recall,
    Sampled,
    flat,
    grid_sources,
    normalized,
    own_columns,
    recall_columns,
    source_of,
    weight_matrices,
)
from bitproof.audit.capture.passes import Passes
from bitproof.audit.capture.placements import is_dtensor
from bitproof.audit.capture.stacks import Split, dtensor, torchao
from bitproof.audit.capture.weights import Weights
from bitproof.audit.events import (
    BiasGradient,
    Candidate,
    Event,
    Gathered,
    Layer,
    LayerResult,
    Role,
    Rows,
    Source,
    Term,
    Unread,
)

_CANDIDATES = 4  # GEMMs of one pass of a call


@dataclass(frozen=True)
class _Kept:
    """The right side of a backward product: x or the weight, transposed."""

    source: Source  # as the forward pass saw it
    lines: Tensor
    recall: Recall  # the whole matrix, if the run still has it
    steady: Rows | None = None  # the weight's rows that are the same in every step


@dataclass(eq=False)
class LayerCall:
    layer: Layer
    linear: Linear
    turn: int | None  # None if this call is not sampled
    aliases: dict[int, Tensor] = field(default_factory=dict)  # that a replay uses for its weights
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
            own.grid_inputs = None if is_dtensor(weight) else grid_sources(flat(inputs).t(), lines)
        deliver = partial(self._gradient, own, module, weight)
        sources: dict[str, Tensor | None] = {"dgrad": x, "wgrad": weight}
        if own.turn is not None and not (own.layer.stock or own.split) and len(outputs) == 1:
            sources["bgrad"] = own.linear.bias(module)
        sources = {role: own.aliases.get(id(tensor), tensor) for role, tensor in sources.items()}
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
        found = Sampled(own.turn or 0, own.split, x, weight, y, sums=sums, bias=bias)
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
        def keep(matrix: Matrix, recall: Recall) -> _Kept:
            lines = suspects.blind(len(matrix), own.turn or 0, x.device)
            return _Kept(source_of(matrix, lines), lines, recall)

        def recall_weight() -> Matrix | None:
            copies = weight_matrices(module, weight, transposed=own.transposed)
            return copies and copies[1]

        steady = columnwise.read(sampling.lines_on(x.device, len(columnwise)))
        own.kept = {
            "dgrad": replace(keep(columnwise, recall_weight), steady=steady),
            "wgrad": keep(matrices.of_tensor(flat(x).t()), recall_columns(x)),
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
            self._sample_bias_gradient(own, flat(own.dy), values)
        elif role == "wgrad" and own.term:
            self._sample_term(own, own.term, weight, flat(own.dy))
        elif role == "wgrad" and (grad is None or getattr(weight, "grad_added_to_main_grad", 0)):
            self._fused_gradient(own, weight, flat(own.dy))
        elif role in own.kept and values is not None and (role == "wgrad" or not own.linear.normed):
            sums = role == "dgrad" and own.split and own.split.style == "column"
            with suppress(Unreadable):
                result = flat(values).t() if role == "wgrad" and own.transposed else values
                self._sample_gradient(
                    own, role, result, sums=bool(sums and not dtensor.summing(grad))
                )

    def _sample_gradient(self, own: LayerCall, role: Role, result: Tensor, *, sums: bool) -> None:
        kept, dy = own.kept[role], own.dy
        assert dy is not None
        if own.split and own.split.style == "column":
            dy = own_columns(dy, own.kept["dgrad"].source.rows.depth, own.split)
        left = dy if role == "dgrad" else flat(dy).t()
        source, right = kept.source, kept.recall()
        if (left.shape[-1], result.shape[-1]) != (source.rows.depth, source.rows.length):
            raise Unreadable("DTensor has placed its operands in another way")
        if sums and right is None:
            raise Unreadable("its weight has been freed")
        found = Sampled(own.turn or 0, own.split, left, right, result, sums=sums, kept=kept.lines)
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
        self._send(own, event, Places(rows, columns, dy.shape[1]), ())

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
            gradients = grid_sources(dy.t(), columns if own.transposed else rows)
            pair = (own.grid_inputs, gradients) if own.transposed else (gradients, own.grid_inputs)
            sides = tuple(zip(*pair, strict=True))
        self._passes.add_fused(weight, sides, held)

    def _send(
        self,
        own: LayerCall,
        result: LayerResult,
        places: Places,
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


def _operands(
    own: LayerCall, module: nn.Module, x: Tensor, y: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, tuple[Matrix, Matrix]]:
    """This rank's input of the GEMM, its output, and its weight as [out, in] and as [in, out]."""
    inputs, result = sampling.local(x), sampling.local(y)
    if inputs is None or result is None or dtensor.summing(x):
        raise Unreadable("its tensors cannot be read")
    shape = (internals.local_tensor(weight) if is_dtensor(weight) else weight).shape
    if own.split and own.split.style == "column" and len(shape) == 2:
        result = own_columns(result, shape[0], own.split)
    sizes = (*result.shape[-1:], *inputs.shape[-1:])
    has_other_tokens = inputs.shape[:-1] != result.shape[:-1] and not own.split
    if has_other_tokens or shape not in (sizes, sizes[::-1])[: 1 if own.split else 2]:
        raise Unreadable("its input and output do not fit a linear map by its matrix")
    own.transposed = shape != sizes or linear.is_transposed(module)
    if (copies := weight_matrices(module, weight, transposed=own.transposed)) is None:
        raise Unreadable("its weight is of a kind that cannot be read")
    return normalized(module, inputs) if own.linear.normed else inputs, result, copies
