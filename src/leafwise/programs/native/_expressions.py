"""Expressions for single numbers, each built once and simplified as it is built."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leafwise.programs._roles import Unsupported

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = "Expr | float"

BOOL, INT32, INT64, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f8"))

MAX_TABLE_BYTES = 2**29
"""Tables of positions grow with the number of points. Beyond this they cost more than they save."""

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"})
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}

_EXACT_FOLDS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "neg": np.negative,
    "abs": np.abs,
    "select": np.where,
}
# Arithmetic on floats is left to the kernel, where subnormals are flushed.
_INTEGER_FOLDS: dict[str, Callable[..., Any]] = _EXACT_FOLDS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Expr:
    """A number that is computed once a row, or once in each turn of a loop.

    Attributes:
        detail: What the operation needs besides its operands.
        value: What it is, if that is known: a number, or one for each turn.
        length: The number of turns of the loop in which it varies, or 0.
        depth: How many loops must finish, one after another, before it can be computed.
        serial: Greater than that of every operand.
    """

    __slots__ = ("depth", "detail", "dtype", "graph", "length", "op", "operands", "serial", "value")

    def __init__(
        self, graph: "Graph", op: str, dtype: DType, operands: tuple["Expr", ...], detail: Any
    ) -> None:
        self.graph, self.op, self.dtype = graph, op, dtype
        self.operands, self.detail = operands, detail
        self.value: Array | None = None
        self.serial = len(graph.nodes)
        self.length: int = max([operand.length for operand in operands], default=0)
        self.depth: int = max([operand.depth for operand in operands], default=0)

    def is_always(self, number: float) -> bool:
        """Whether it is known to be this number."""
        return self.value is not None and not self.length and self.value.item() == number

    def like(self, other: Operand) -> "Expr":
        """A node as it is, or a number in this node's dtype."""
        return other if isinstance(other, Expr) else self.graph.constant(other, self.dtype)

    def apply(self, op: str, *others: Operand) -> "Expr":
        """An operation on this and other operands of the same dtype."""
        dtype = BOOL if op in COMPARISONS else self.dtype
        return self.graph.apply(op, dtype, (self, *map(self.like, others)))

    def astype(self, dtype: DType) -> "Expr":
        """The nearest number of another dtype. Floats truncate and saturate."""
        if dtype == self.dtype:
            return self
        return self.apply("ne", 0) if dtype == BOOL else self.graph.apply("convert", dtype, (self,))

    def view(self, dtype: DType) -> "Expr":
        """The same bits, as another dtype of the same size."""
        return self if dtype == self.dtype else self.graph.apply("bitcast", dtype, (self,))

    def where(self, condition: "Expr", otherwise: Operand) -> "Expr":
        """This where a condition holds."""
        return self.graph.apply("select", self.dtype, (condition, self, self.like(otherwise)))

    def unless(self, condition: "Expr", instead: Operand) -> "Expr":
        """This except where a condition holds."""
        return self.like(instead).where(condition, self)

    def clip(self, lower: Operand, upper: Operand) -> "Expr":
        """The nearest number between two limits."""
        return self.apply("max", lower).apply("min", upper)

    def plus(self, product: "Expr") -> "Expr":
        """The sum with a product, which is not rounded first if the processor can fuse them."""
        return self.apply("fusing_add", product)

    def __add__(self, other: Operand) -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Expr":
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> "Expr":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Expr":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Expr":
        return self.like(other) / self

    def __and__(self, other: Operand) -> "Expr":
        return self.apply("and", other)

    def __or__(self, other: Operand) -> "Expr":
        return self.apply("or", other)

    def __lt__(self, other: Operand) -> "Expr":
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> "Expr":
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> "Expr":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Expr":
        return self.like(other) <= self

    def __neg__(self) -> "Expr":
        return self.apply("neg")

    def __abs__(self) -> "Expr":
        return self.apply("abs")


class Graph:
    """The maker of nodes. Equal expressions are the same node."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Expr] = {}
        self._table_bytes = 0

    def zero(self, dtype: DType) -> Expr:
        """The structural zero, which annihilates even infinity and NaN."""
        return self._known("zero", np.zeros((), dtype))

    def constant(self, value: ArrayLike, dtype: DType) -> Expr:
        """A number written into the code, or a table with one for each turn of a loop."""
        array = np.asarray(value, dtype)
        if array.ndim:
            bits = array.view(f"u{dtype.itemsize}")
            if bits[0] != bits[-1] or (bits != bits[0]).any():
                return self._known("table", array)
        return self._known("constant", array[0, ...] if array.ndim else array)

    def literal(self, value: ArrayLike, dtype: DType) -> Expr:
        """A constant of the trace. Floats are passed at run time: many count the points."""
        node = self.constant(value, dtype)
        if node.value is None or node.length or dtype.kind != "f" or node.value in (-1, 0, 1):
            return node
        return self._known("literal", node.value)

    def _known(self, op: str, array: Array) -> Expr:
        data = array.tobytes()
        if (node := self.nodes.get(key := (op, array.dtype, data))) is None:
            self._table_bytes += len(data)
            if self._table_bytes > MAX_TABLE_BYTES:
                raise Unsupported("the function slices, reshapes or reorders too many points")
            node = self.nodes[key] = Expr(self, op, array.dtype, (), None)
            node.value = np.frombuffer(data, array.dtype).reshape(array.shape)
            node.length = array.size if array.ndim else 0
        return node

    def reduce(self, op: str, term: Expr, length: int) -> Expr:
        """A term combined over the turns of a loop."""
        if term.op == "zero":
            return term
        if op == "add" and not term.length:
            return term * self.literal(np.array(length).astype(term.dtype), term.dtype)
        node = self.apply("reduce", term.dtype, (term,), (op, length))
        node.length, node.depth = 0, term.depth + 1
        return node

    def apply(
        self, op: str, dtype: DType, operands: tuple[Expr, ...], detail: Hashable = None
    ) -> Expr:
        """An operation, or something simpler that equals it."""
        if op in _ON_BOOLS and dtype == BOOL:
            op = _ON_BOOLS[op]
        if op in _COMMUTATIVE and operands[0].serial > operands[1].serial:
            operands = operands[::-1]
        if (node := self.nodes.get(key := (op, dtype, operands, detail))) is None:
            node = self.nodes[key] = (
                _simplified(op, dtype, operands)
                or self._folded(op, dtype, operands)
                or Expr(self, op, dtype, operands, detail)
            )
        return node

    def _folded(self, op: str, dtype: DType, operands: tuple[Expr, ...]) -> Expr | None:
        values = [operand.value for operand in operands if operand.value is not None]
        if not operands or len(values) < len(operands):
            return None
        from_float = operands[-1].dtype.kind == "f"
        with np.errstate(all="ignore"):
            if op == "convert" and (dtype.kind == "f" or not from_float):
                return self.literal(values[0].astype(dtype), dtype)
            fold = (_EXACT_FOLDS if from_float else _INTEGER_FOLDS).get(op)
            return self.literal(fold(*values), dtype) if fold else None


def _simplified(op: str, dtype: DType, operands: tuple[Expr, ...]) -> Expr | None:
    """The result of an operation that changes nothing, or that meets a structural zero."""
    if op == "select":
        condition, chosen, other = operands
        if chosen is other or condition.is_always(True):
            return chosen
        return other if condition.is_always(False) else None
    if op in ("neg", "convert", "div") and operands[0].op == "zero" and dtype.kind == "f":
        return operands[0].graph.zero(dtype)
    if op == "neg" and operands[0].op == "neg":
        return operands[0].operands[0]
    if op == "div" and operands[1].is_always(1):
        return operands[0]
    if op == "sub" and "zero" in (operands[0].op, operands[1].op):
        return operands[0] if operands[1].op == "zero" else -operands[1]
    if op in ("add", "mul", "and", "or"):
        for a, b in (operands, operands[::-1]):
            if a.op == "zero" and op in ("add", "mul"):
                return b if op == "add" else a
            if op == "mul" and (a.is_always(1) or a.is_always(-1)):
                return b if a.is_always(1) else -b
            if op in ("and", "or") and dtype == BOOL and a.op == "constant":
                return b if a.is_always(op == "and") else a
    return None


def neutral(op: str, dtype: DType) -> float:
    """The result of a reduction over nothing."""
    if op in ("add", "or", "xor"):
        return 0
    if op == "mul":
        return 1
    if op == "and" or dtype == BOOL:
        return op != "max" and int(np.invert(np.zeros((), dtype)))
    if dtype.kind == "f":
        return np.inf if op == "min" else -np.inf
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
