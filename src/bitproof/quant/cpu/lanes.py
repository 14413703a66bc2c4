"""The language of the CPU kernels: Python operators that emit LLVM instructions.

A kernel's Python function runs once, to be traced. So Python's `for` unrolls, and Python's `if` is
decided at compile time. For a loop or a branch in the compiled code, use `loop` and `when`. No
fast-math flag is set, so each float operation is the IEEE one. LLVM splits vectors to fit the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
BUILDER: ContextVar[Any] = ContextVar("builder")  # the IRBuilder of the kernel that is being traced
Operand: TypeAlias = "Value | float"


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        a, b = _alike(self, other)
        return Value(getattr(BUILDER.get(), on_floats if a.is_float else on_integers)(a.ir, b.ir))

    return emit


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        a, b = _alike(self, other)
        builder = BUILDER.get()
        compare = builder.fcmp_ordered if a.is_float else builder.icmp_signed
        return Value(compare(sign, a.ir, b.ir))

    return emit


class Value:
    """A scalar or a vector. `>>`, `//` and widening take an integer as unsigned."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = not isinstance(self.kind, ir.IntType)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.kind) / self

    def __bool__(self) -> bool:
        raise TypeError("a kernel branches with `when` or `where`")

    def to(self, kind: Any) -> "Value":
        """Convert to another type. Floats round to nearest, or toward zero to an integer type."""
        if kind == self.kind:
            return self
        if isinstance(kind, ir.IntType):
            how = "fptosi" if self.is_float else "zext" if kind.width > self.kind.width else "trunc"
        else:
            how = "sitofp" if not self.is_float else "fpext" if kind == F64 else "fptrunc"
        return Value(getattr(BUILDER.get(), how)(self.ir, vector(kind, self.lanes)))

    def view(self, kind: Any) -> "Value":
        """Reinterpret the bits. Seen as wider integers, a vector has fewer lanes."""
        lanes = self.lanes * getattr(self.kind, "width", 32) // getattr(kind, "width", 32)
        return Value(BUILDER.get().bitcast(self.ir, vector(kind, lanes)))

    def pick(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Shuffle: select lanes by index, from this vector followed by `other`."""
        mask = listed(I32, tuple(indices))
        return Value(
            BUILDER.get().shuffle_vector(self.ir, (self if other is None else other).ir, mask)
        )

    def repeat(self, lanes: int) -> "Value":
        """Broadcast a scalar to a vector."""
        if self.lanes == lanes:
            return self
        one = BUILDER.get().insert_element(vector(self.kind, 1)(ir.Undefined), self.ir, I32(0))
        return Value(one).pick([0] * lanes)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce a vector to a scalar, by combining its two halves until one lane is left."""
        if self.lanes == 1:
            return Value(BUILDER.get().extract_element(self.ir, I32(0)))
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).reduce(combine)


@cache
def vector(kind: Any, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


def constant(number: Operand, kind: Any = I64, lanes: int = 0) -> Value:
    if isinstance(number, Value):
        return number.repeat(lanes)
    return Value(listed(kind, (number,) * lanes) if lanes else kind(number))


@cache
def listed(kind: Any, numbers: tuple[float, ...]) -> Any:
    """A constant vector with these lanes."""
    return vector(kind, len(numbers))(list(numbers))


def _alike(*operands: Operand) -> list[Value]:
    """Give Python numbers the type of the first `Value`, and broadcast all to the same lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    return [constant(x, values[0].kind, max(v.lanes for v in values)) for x in operands]


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return Value(BUILDER.get().select(condition.ir, *(value.ir for value in _alike(yes, no))))


def minimum(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    return where(a > b, a, b)


def intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    known = builder.module.globals.get(name)
    return builder.call(known or ir.Function(builder.module, signature, name), arguments)


def fma(a: Value, b: Value, c: Value, *, exact_product: bool = False) -> Value:
    """a * b + c on float32, rounded once.

    With `exact_product`, a multiply and an add give the same bits, so a CPU without FMA uses those.
    """
    a, b, c = _alike(a, b, c)
    name = f"llvm.{'fmuladd' if exact_product else 'fma'}.v{a.lanes}f32"
    return Value(intrinsic(name, a.ir.type, a.ir, b.ir, c.ir))


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose n vectors of n lanes, by interleaving the two halves of the list log2(n) times."""
    n = len(rows)
    low, high = ([i // 2 + i % 2 * n + start for i in range(n)] for start in (0, n // 2))
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
        rows = [a.pick(half, b) for a, b in pairs for half in (low, high)]
    return rows


def reduce_each(rows: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce n vectors of n lanes: lane i of the result comes from rows[i]. One gives a scalar."""
    n = len(rows)
    if n == 1:
        return rows[0].reduce(combine)
    even, odd = range(0, 2 * n, 2), range(1, 2 * n, 2)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(a.pick(even, b), a.pick(odd, b)) for a, b in pairs]
    return rows[0]


class Variable:
    """A mutable value, which a `loop` carries from one iteration to the next."""

    def __init__(self, first: Value) -> None:
        builder = BUILDER.get()
        with builder.goto_entry_block():
            self._slot = builder.alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        BUILDER.get().store(new.ir, self._slot)

    def lane(self, index: Value) -> Value:
        """The lane at an index that is known only at run time. A scalar has only lane 0."""
        builder = BUILDER.get()
        kind = self.value.kind
        first = builder.bitcast(self._slot, kind.as_pointer())
        return Value(builder.load(builder.gep(first, [index.ir])))


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """A `range` loop in the compiled code. Its body is traced once."""
    builder = BUILDER.get()
    index = Variable(constant(start))
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < stop).ir, body, end)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    builder.branch(test)
    builder.position_at_end(end)


def when(condition: Value) -> AbstractContextManager[None]:
    """An `if` in the compiled code."""
    return BUILDER.get().if_then(condition.ir)
