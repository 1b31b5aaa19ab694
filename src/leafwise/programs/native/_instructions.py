"""Operations on numbers and on vectors of them, as the text of LLVM instructions."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafwise.programs.native._expressions import COMPARISONS, DType, Expr

# A product fuses with a sum only if both say `contract`. The model's own sums never do, since
# `r * r - x * x` would then not be 0 where `x` is `r`.
_INSTRUCTIONS = {
    "add": {"f": "fadd", "i": "add", "u": "add"},
    "fusing_add": {"f": "fadd contract", "i": "add", "u": "add"},
    "sub": {"f": "fsub", "i": "sub", "u": "sub"},
    "mul": {"f": "fmul contract", "i": "mul", "u": "mul"},
    "div": {"f": "fdiv", "i": "sdiv", "u": "udiv"},
    "rem": {"i": "srem", "u": "urem"},
    "eq": {"f": "fcmp oeq", "i": "icmp eq", "u": "icmp eq"},
    "ne": {"f": "fcmp une", "i": "icmp ne", "u": "icmp ne"},
    "lt": {"f": "fcmp olt", "i": "icmp slt", "u": "icmp ult"},
    "le": {"f": "fcmp ole", "i": "icmp sle", "u": "icmp ule"},
    **{op: {"i": op, "u": op} for op in ("and", "or", "xor", "shl", "lshr", "ashr")},
}
_INTRINSICS = {
    "min": {"f": "minimum", "i": "smin", "u": "umin"},
    "max": {"f": "maximum", "i": "smax", "u": "umax"},
    "abs": {"f": "fabs"},
    **{op: {"f": op} for op in ("sqrt", "floor", "ceil", "round", "roundeven", "copysign")},
}


class Type(NamedTuple):
    """A number, or a vector of `width` numbers."""

    dtype: DType
    width: int = 0

    @property
    def kind(self) -> str:
        """Float, signed or unsigned, as NumPy abbreviates them. Booleans are unsigned."""
        return "u" if self.dtype.kind == "b" else self.dtype.kind

    @property
    def bits(self) -> int:
        return 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic refers to it."""
        number = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return f"v{self.width}{number}" if self.width else number

    @functools.cache  # noqa: B019 (there are few types)
    def __str__(self) -> str:
        number = {32: "float", 64: "double"}[self.bits] if self.kind == "f" else f"i{self.bits}"
        return f"<{self.width} x {number}>" if self.width else number


class Register(NamedTuple):
    """The result of an instruction, or a constant."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(number: float, of: Type) -> Register:
    """A number, repeated if the type is a vector."""
    text = f"0x{struct.pack('>d', number).hex()}" if of.kind == "f" else str(int(number))
    if of.width:
        text = f"splat ({Type(of.dtype)} {text})"
    return Register(of, text)


class Writer:
    """The instructions of a function, and the other functions that they call.

    Attributes:
        block: The label of the basic block that is being written.
    """

    def __init__(self, block: str = "%entry") -> None:
        self.block = block
        self.lines: list[str] = []
        self.callees: dict[str, str] = {}
        self.libm: set[str] = set()
        self.count = 0

    def name(self) -> str:
        """A name not yet used."""
        self.count += 1
        return f"%v{self.count}"

    def begin(self, label: str) -> None:
        """Start a basic block."""
        self.lines.append(f"{label[1:]}:")
        self.block = label

    def enter(self, label: str) -> None:
        """Start a basic block that follows the current one."""
        self.lines.append(f"br label {label}")
        self.begin(label)

    def assign(self, instruction: str) -> str:
        """Write an instruction, and name its result."""
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def write(self, result: Type, instruction: str) -> Register:
        """Write an instruction that gives a number or a vector."""
        return Register(result, self.assign(instruction))

    def call(self, result: Type | str, function: str, *arguments: Register | str) -> str:
        """The text of a call, whose function is then declared."""
        if function not in self.callees:
            types = (a.rsplit(" ", 1)[0] if isinstance(a, str) else str(a.type) for a in arguments)
            self.callees[function] = f"declare {result} @{function}({', '.join(types)}) nounwind"
        return f"{result} @{function}({', '.join(map(str, arguments))})"

    def splat(self, x: Register, width: int) -> Register:
        """A vector that repeats a number."""
        of = Type(x.type.dtype, width)
        first = self.write(of, f"insertelement {of} poison, {x}, i32 0")
        return self.write(
            of, f"shufflevector {first}, {of} poison, <{width} x i32> zeroinitializer"
        )

    def compute(self, node: Expr, operands: Sequence[Register]) -> Register:
        """A node, from its operands."""
        if node.op == "convert":
            return self.convert(operands[0], node.dtype)
        if node.op == "bitcast":
            of = Type(node.dtype, operands[0].type.width)
            return self.write(of, f"bitcast {operands[0]} to {of}")
        if node.op == "call":
            return self.library(node.detail, operands)
        return self.operation(node.op, *operands)

    def operation(self, op: str, *operands: Register) -> Register:
        """An operation of the expression graph, on operands of one width."""
        x = operands[-1]
        of = x.type
        if op in _INSTRUCTIONS:
            result = Type(np.dtype(bool), of.width) if op in COMPARISONS else of
            return self.write(result, f"{_INSTRUCTIONS[op][of.kind]} {operands[0]}, {x.name}")
        if op == "select":
            return self.write(of, f"select {', '.join(map(str, operands))}")
        if op == "neg":
            return self.write(
                of, f"fneg {x}" if of.kind == "f" else f"sub {constant(0, of)}, {x.name}"
            )
        if op == "abs" and of.kind != "f":
            return x if of.kind == "u" else self.operation("max", x, self.operation("neg", x))
        function = f"llvm.{_INTRINSICS[op][of.kind]}.{of.suffix}"
        return self.write(of, f"call {self.call(of, function, *operands)}")

    def convert(self, x: Register, dtype: DType) -> Register:
        """A conversion to anything but a Boolean."""
        old, new = x.type, Type(dtype, x.type.width)
        if old.kind == "f" and new.kind != "f":
            function = f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat.{new.suffix}.{old.suffix}"
            return self.write(new, f"call {self.call(new, function, x)}")
        if old.kind == "f":
            cast = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.kind == "f":
            cast = "sitofp" if old.kind == "i" else "uitofp"
        elif new.bits > old.bits:
            cast = "sext" if old.kind == "i" else "zext"
        else:
            cast = "trunc" if new.bits < old.bits else "bitcast"
        return self.write(new, f"{cast} {x} to {new}")

    def across(self, op: str, x: Register) -> Register:
        """The elements of a vector, combined."""
        of = Type(x.type.dtype)
        name = _INTRINSICS[op][of.kind] if op in _INTRINSICS else op
        function = f"llvm.vector.reduce.{'f' if of.kind == 'f' else ''}{name}.{x.type.suffix}"
        if of.kind == "f" and op in ("add", "mul"):
            start = constant(-0.0 if op == "add" else 1.0, of)
            return self.write(of, f"call reassoc {self.call(of, function, start, x)}")
        return self.write(of, f"call {self.call(of, function, x)}")

    def library(self, function: str, operands: Sequence[Register]) -> Register:
        """A function of C's library, called for each element."""
        self.libm.add(function)
        of = operands[0].type
        if not of.width:
            return self.write(of, f"call {self.call(of, function, *operands)} nobuiltin")
        # In a function of its own, so that the loop saves its registers once for all elements.
        if (each := f"each.{function}") not in self.callees:
            inner, result = Writer(), Register(of, "poison")
            vectors = [Register(of, inner.name()) for _ in operands]
            for k in range(of.width):
                numbers = [
                    inner.write(Type(of.dtype), f"extractelement {v}, i32 {k}") for v in vectors
                ]
                number = inner.library(function, numbers)
                result = inner.write(of, f"insertelement {result}, {number}, i32 {k}")
            header = f"define internal {of} @{each}({', '.join(map(str, vectors))}) nounwind {{"
            self.callees |= inner.callees
            self.callees[each] = "\n".join([header, *inner.lines, f"ret {result}", "}"])
        return self.write(of, f"call {self.call(of, each, *operands)}")
