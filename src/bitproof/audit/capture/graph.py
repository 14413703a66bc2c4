"""Reads autograd's graph, and listens on its edges, without adding to it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter

from bitproof.audit.capture import internals
from bitproof.audit.capture.internals import Node

Edge = tuple[Node, int]
Hook = Callable[[Callable[..., object]], Callable[..., None]]  # makes a function safe to register
# How the names of autograd's nodes begin.
_NOT_LINEAR = (
    *("Relu", "LeakyRelu", "Gelu", "Silu", "Elu", "Tanh", "Sigmoid", "Softplus", "Hardswish"),
    *("Mish", "Softmax", "LogSoftmax", "NativeDropout", "NativeLayerNorm", "NativeGroupNorm"),
    *("FusedRmsNorm", "LinalgVectorNorm", "Norm", "Mean", "Var", "Std", "Sqrt", "Rsqrt"),
)
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "GroupedMm", "ScaledMm", "Linear")
_VIEWS = ("TBack", "Transpose", "Permute", "View", "UnsafeView", "Expand", "ToCopy", "Select")
_FUSED = {"FlexAttention": "flex attention", "Convolution": "convolution", "Rnn": "recurrent"}


def is_leaf(node: Node) -> bool:
    return node.name() == "torch::autograd::AccumulateGrad"


def children(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def walk(roots: Iterable[Node], follow: Callable[[Node], bool] = bool) -> Iterator[Node]:
    seen = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is not None and node not in seen and follow(node):
            seen.add(node)
            yield node
            stack += (child for child, _ in node.next_functions)


def nodes_of_call(outputs: Iterable[Tensor], inputs: Iterable[Tensor], start: int) -> list[Node]:
    """The nodes between a call's inputs and its outputs. `start` is its first sequence number.

    Each thread numbers its own nodes, so the number alone would not end the walk.
    """
    ends = {tensor.grad_fn for tensor in inputs}

    def is_inside(node: Node) -> bool:
        return node not in ends and not is_leaf(node) and internals.number_of(node) >= start

    return list(walk((tensor.grad_fn for tensor in outputs), is_inside))


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """As autograd knows it. A pipeline may free an output, and keep the tensor for its graph."""
    node = tensor.grad_fn
    return tuple(tensor.shape) if node is None else internals.input_shape(node, tensor.output_nr)


def is_scalar(edge: Edge) -> bool:
    return math.prod(internals.input_shape(*edge)) == 1


def not_linear(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The names of torch's own nodes among these that are no linear maps, such as Relu."""
    names = (node.name() for node in nodes if not isinstance(node, BackwardCFunction))
    return tuple(name.partition("Backward")[0] for name in names if name.startswith(_NOT_LINEAR))


def multiplied(nodes: Iterable[Node]) -> set[Node]:
    """The leaves that a GEMM reads, or that a custom function reads and so may multiply by."""
    readers = (
        node
        for node in nodes
        if isinstance(node, BackwardCFunction) or node.name().startswith(_PRODUCTS)
    )
    operands = [child for node in readers for child, _ in children(node)]
    below = walk(operands, lambda node: is_leaf(node) or node.name().startswith(_VIEWS))
    return set(filter(is_leaf, below))


def parameter_behind(tensor: Tensor) -> Tensor | None:
    """The parameter that it is, or that it is a view or a cast of."""
    node: Node = tensor.grad_fn
    while node is not None and node.name().startswith(_VIEWS):
        node = node.next_functions[0][0]
    found = node.variable if node is not None and is_leaf(node) else tensor
    return found if isinstance(found, Parameter) else None


def fused_kind(node: Node) -> str | None:
    """For a kernel of torch's that has GEMMs inside it, what kind it is."""
    name = node.name()
    return next((kind for part, kind in _FUSED.items() if part in name), None)


def function_name(node: Node) -> str | None:
    """The name of its `autograd.Function`, if it has one."""
    name = node.name()
    return name.removesuffix("Backward") if isinstance(node, BackwardCFunction) else None


def gives_codes(node: Node) -> bool:
    """Whether it is of a cast to 8 bits."""
    return node.name().startswith("ToCopy") and internals.input_dtype(node, 0).itemsize == 1


def is_compiled(node: Node) -> bool:
    return function_name(node) == "CompiledFunction"


def is_torchs(node: Node) -> bool:
    """Whether torch defines this function. Those only checkpoint, hook or move tensors."""
    return internals.function_of(node).__module__.startswith("torch.")


def hook_gradients(
    nodes: Sequence[Node],
    y: Tensor,
    inputs: Mapping[str, Tensor | None],
    deliver: Callable[[str, Tensor | None], None],
    hook: Hook,
) -> None:
    """Deliver y's gradient as "dy", and then what these nodes alone give to each of `inputs`.

    After the last of those comes "end".
    """
    # If a view is changed in place, its own node never runs, and that of its base does.
    base = internals.base_of(y)
    if base is not None and base.numel() == y.numel() and base.grad_fn in nodes:
        y = base if base.is_contiguous() and y.is_contiguous() else y
    last: Node = y.grad_fn
    if last not in nodes:
        return
    # Autocast shares one cast of a leaf among all its uses, so an edge ends before that cast.
    roles = {
        node: [
            (i, role) for i, edge in enumerate(node.next_functions) for role in _fed(edge, inputs)
        ]
        for node in nodes
        if node is last or not _fed((node, 0), inputs)
    }
    expected = Counter(role for edges in roles.values() for _, role in edges)
    parts: dict[str, list[Tensor | None]] = {}
    slot = y.output_nr

    def begin(grads: tuple[Tensor | None, ...]) -> None:
        parts.clear()
        if grads[slot] is not None:
            parts.update({role: [] for role in expected})
            deliver("dy", grads[slot])

    def collect(edges: list[tuple[int, str]], grads: tuple[Any, ...], _: object) -> None:
        for i, role in edges:
            if role not in parts:
                continue
            parts[role].append(grads[i])
            if len(parts[role]) == expected[role]:
                given = [grad for grad in parts.pop(role) if grad is not None]
                deliver(role, _total(given))
                if not parts:
                    deliver("end", None)

    if expected:
        last.register_prehook(hook(begin))
    for node, edges in roles.items():
        if edges:
            node.register_hook(hook(partial(collect, edges)))


def _total(grads: list[Tensor]) -> Tensor | None:
    if len(grads) < 2:
        return grads[0] if grads else None
    return sum((grad.detach() for grad in grads[1:]), grads[0].detach())


def _fed(edge: Edge, inputs: Mapping[str, Tensor | None]) -> list[str]:
    """The input that this edge leads to, directly or through casts."""
    node, slot = edge
    while node is not None:
        for role, tensor in inputs.items():
            if tensor is None or not tensor.requires_grad:
                continue
            if is_leaf(node) and node.variable is tensor:
                return [role]
            if node is tensor.grad_fn and slot == tensor.output_nr:
                return [role]
        if node.name() != "ToCopyBackward0":
            break
        node, slot = node.next_functions[0]
    return []
