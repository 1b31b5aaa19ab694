"""The routines that fill one buffer from others. Each is compiled once, and all kernels share it.

Their arguments are addresses and 64-bit integers. Every buffer has `MARGIN` zeros on either side,
and a routine may read those. It writes only within its result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from leafwise.programs.native._expressions import BOOL, FLOAT64, INT64, DType
from leafwise.programs.native._instructions import Register, Type, Writer, constant

MARGIN = 64
"""The most outputs that `correlate` computes at once."""

COLUMNS = 4
"""How many vectors a matrix multiplies while it is read once."""

_WORD, _NUMBER = Type(INT64), Type(FLOAT64)

Integer = Register | int


def _word(x: Integer) -> Register:
    return constant(x, _WORD) if isinstance(x, int) else x


class _Routine(Writer):
    """A function with loops. Its parameters are named `addresses` and then `integers`."""

    def __init__(self, width: int, addresses: Sequence[str], integers: str) -> None:
        super().__init__()
        self.vector = Type(FLOAT64, width)
        self.integers = [Register(_WORD, f"%{name}") for name in integers.split()]
        self.parameters = [*(f"ptr %{name}" for name in addresses), *map(str, self.integers)]

    def text(self) -> str:
        header = f"define void @kernel({', '.join(self.parameters)}) nounwind {{\nentry:"
        return "\n".join([header, *self.lines, "ret void\n}", *self.callees.values()])

    def integer(self, op: str, *operands: Integer) -> Register:
        return functools.reduce(functools.partial(self.operation, op), map(_word, operands))

    def choose(self, condition: Register, chosen: Integer, other: Integer) -> Register:
        return self.operation("select", condition, _word(chosen), _word(other))

    @contextlib.contextmanager
    def loop(
        self, start: Integer, stop: Integer, step: int = 1, carried: list[Register] | None = None
    ) -> Iterator[Register]:
        """A loop, perhaps of no turns. Its body replaces the entries of `carried`."""
        carried = [] if carried is None else carried
        before, head, body, after = self.block, self.name(), self.name(), self.name()
        starts = [_word(start), *carried]
        turn, *olds = (Register(x.type, self.name()) for x in starts)
        self.enter(head)
        phis = len(self.lines)
        self.lines.append(f"br {self.integer('lt', turn, stop)}, label {body}, label {after}")
        self.begin(body)
        carried[:] = olds
        yield turn
        news = [self.integer("add", turn, step), *carried]
        self.lines.append(f"br label {head}")
        self.lines[phis:phis] = [
            f"{old.name} = phi {old.type} [{first.name}, {before}], [{new.name}, {self.block}]"
            for old, first, new in zip([turn, *olds], starts, news, strict=True)
        ]
        carried[:] = olds
        self.begin(after)

    def address(self, array: str, at: Integer, dtype: DType = FLOAT64) -> str:
        return "ptr " + self.assign(f"getelementptr {Type(dtype)}, ptr %{array}, {_word(at)}")

    def load(self, of: Type, array: str, at: Integer, mask: Register | None = None) -> Register:
        address, size = self.address(array, at, of.dtype), of.dtype.itemsize
        if mask is None:
            return self.write(of, f"load {of}, {address}, align {size}")
        arguments = address, f"i32 {size}", mask, constant(0, of)
        call = self.call(of, f"llvm.masked.load.{of.suffix}.p0", *arguments)
        return self.write(of, f"call {call}")

    def store(self, x: Register, array: str, at: Integer, mask: Register | None = None) -> None:
        address = self.address(array, at)
        if mask is None:
            self.lines.append(f"store {x}, {address}, align 8")
        else:
            function = f"llvm.masked.store.{x.type.suffix}.p0"
            self.lines.append(f"call {self.call('void', function, x, address, 'i32 8', mask)}")

    def below(self, at: Integer, stop: Integer) -> Register:
        """Which elements of the vector that starts here come before `stop`."""
        width = self.vector.width
        left = self.splat(self.integer("sub", stop, at), width)
        steps = ", ".join(f"i64 {k}" for k in range(width))
        return self.write(Type(BOOL, width), f"icmp sgt {left}, <{steps}>")

    def repeated(self, array: str, at: Integer) -> Register:
        return self.splat(self.load(_NUMBER, array, at), self.vector.width)

    def plus_product(self, total: Register, a: Register, b: Register) -> Register:
        return self.operation("fusing_add", total, self.operation("mul", a, b))

    def support(self, array: str, size: Register, matters: Register) -> list[Register]:
        """The first place that does not hold 0 and the one after the last, or else 0 and `size`."""
        width = self.vector.width
        of, zero = Type(INT64, width), constant(0, self.vector)
        steps = Register(of, f"<{', '.join(f'i64 {k}' for k in range(width))}>")
        ends = [self.splat(size, width), constant(-1, of), steps]
        with self.loop(0, self.choose(matters, size, 0), width, ends) as at:
            first, last, places = ends
            counts = self.operation("ne", self.load(self.vector, array, at), zero)
            ends[0] = self.operation("select", counts, self.operation("min", first, places), first)
            ends[1] = self.operation("select", counts, places, last)
            ends[2] = self.operation("add", places, constant(width, of))
        first, end = (
            self.across("min", ends[0]),
            self.integer("add", self.across("max", ends[1]), 1),
        )
        return [self.choose(matters, first, 0), self.choose(matters, end, size)]


def _correlate(width: int, _: DType) -> _Routine:
    """`out[i] = sum(x[i + k - low] * taps[k])` for `i` from `start` to `stop`.

    Zeros at the ends of either are skipped, since a response is often far shorter than its array.
    Taps that are a vector apart are taken in turn, so each needs only one new vector of `x`.
    """
    r = _Routine(width, ["out", "x", "taps"], "points count low start stop")
    points, count, low, start, stop = r.integers
    vectors = 8 if width == MARGIN // 8 else 6  # twice as many must fit in the registers
    is_long = r.integer("lt", MARGIN, count)  # or else the search costs more than it can save
    x_first, x_end = r.support("x", points, is_long)
    first_tap, end_tap = r.support("taps", count, is_long)
    zero = constant(0, r.vector)
    doubt = [zero]
    with r.loop(start, stop, vectors * width, doubt) as i:
        origin, sums = r.integer("sub", i, low), [zero] * vectors
        first = r.integer("max", first_tap, r.integer("sub", x_first, origin, vectors * width - 1))
        end = r.integer("min", end_tap, r.integer("sub", x_end, origin))
        with r.loop(first, r.integer("min", end, r.integer("add", first, width)), 1, sums) as phase:
            places = [r.integer("add", origin, phase, v * width) for v in range(vectors - 1)]
            carried = [*sums, *(r.load(r.vector, "x", at) for at in places)]
            ahead = r.integer("add", origin, (vectors - 1) * width)
            with r.loop(phase, end, width, carried) as k:
                window = [*carried[vectors:], r.load(r.vector, "x", r.integer("add", ahead, k))]
                tap = r.repeated("taps", k)
                pairs = zip(carried, window, strict=False)
                carried[:] = [*(r.plus_product(total, x, tap) for total, x in pairs), *window[1:]]
            sums[:] = carried[:vectors]
        for v, total in enumerate(sums):
            at = r.integer("add", i, v * width)
            r.store(total, "out", at, r.below(at, stop))
        together = functools.reduce(functools.partial(r.operation, "add"), sums)
        doubt[0] = r.plus_product(doubt[0], together, zero)
    # A tap that is not finite has met the margins too, so each sum is then taken again without.
    spoilt = r.across("add", doubt[0])
    with r.loop(start, r.choose(r.operation("ne", spoilt, spoilt), stop, start)) as i:
        origin, exact = r.integer("sub", i, low), [constant(0, _NUMBER)]
        first = r.integer("max", 0, r.integer("sub", 0, origin))
        with r.loop(
            first, r.integer("min", count, r.integer("sub", points, origin)), 1, exact
        ) as k:
            x = r.load(_NUMBER, "x", r.integer("add", origin, k))
            exact[0] = r.plus_product(exact[0], x, r.load(_NUMBER, "taps", k))
        r.store(exact[0], "out", i)
    return r


def _accumulate(width: int, _: DType) -> _Routine:
    """Running sums, forwards if `step` is 1 and backwards if it is -1."""
    r = _Routine(width, ["out", "x"], "count step")
    count, step = r.integers
    first = r.choose(r.integer("lt", step, 0), r.integer("sub", count, 1), 0)
    carried = [first, constant(0, _NUMBER)]
    with r.loop(0, count, 1, carried):
        at, total = carried
        total = r.operation("add", total, r.load(_NUMBER, "x", at))
        r.store(total, "out", at)
        carried[:] = r.integer("add", at, step), total
    return r


def _deposit(width: int, _: DType) -> _Routine:
    """The sum of the terms in each bin. Every target must be one of the bins."""
    r = _Routine(width, ["out", "targets", "terms"], "count bins")
    count, bins = r.integers
    with r.loop(0, bins, width) as at:
        r.store(constant(0, r.vector), "out", at, r.below(at, bins))

    def add(term: Register, at: Register) -> None:
        r.store(r.operation("add", r.load(_NUMBER, "out", at), term), "out", at)

    # Neighbours often share a bin, and each would wait for the last. The margins add 0 to bin 0.
    with r.loop(0, count, width) as start:
        first, targets = (
            r.load(_WORD, "targets", start),
            r.load(Type(INT64, width), "targets", start),
        )
        is_one = r.across("and", r.operation("eq", targets, r.splat(first, width)))
        with r.loop(0, r.choose(is_one, 1, 0)):
            add(r.across("add", r.load(r.vector, "terms", start)), first)
        with r.loop(start, r.integer("add", start, r.choose(is_one, 0, width))) as k:
            add(r.load(_NUMBER, "terms", k), r.load(_WORD, "targets", k))
    return r


def _for_matrix(width: int) -> _Routine:
    names = [f"{name}{column}" for name in ("out", "x") for column in range(COLUMNS)]
    return _Routine(width, [*names, "matrix"], "terms count")


def _entries(r: _Routine, dtype: DType, at: Register, mask: Register) -> Register:
    """Part of a matrix, which may be an input and so has no margins."""
    x = r.load(Type(dtype, r.vector.width), "matrix", at, mask)
    return x if dtype == FLOAT64 else r.convert(x, FLOAT64)


def _multiply(width: int, dtype: DType) -> _Routine:
    """`out = matrix @ x` for each column, two rows at a time."""
    r = _for_matrix(width)
    terms, count = r.integers
    with r.loop(0, count, 2) as i:
        rows = i, r.integer("min", r.integer("add", i, 1), r.integer("sub", count, 1))
        starts = [r.integer("mul", row, terms) for row in rows]
        sums = [constant(0, r.vector)] * (len(rows) * COLUMNS)
        with r.loop(0, terms, width, sums) as k:
            mask = r.below(k, terms)
            entries = [_entries(r, dtype, r.integer("add", at, k), mask) for at in starts]
            factors = [r.load(r.vector, f"x{column}", k) for column in range(COLUMNS)]
            pairs = [(entry, x) for x in factors for entry in entries]
            sums[:] = [r.plus_product(s, *pair) for s, pair in zip(sums, pairs, strict=True)]
        for n, total in enumerate(sums):
            r.store(r.across("add", total), f"out{n // len(rows)}", rows[n % len(rows)])
    return r


def _multiply_transposed(width: int, dtype: DType) -> _Routine:
    """`out = x @ matrix` for each column, two vectors at a time."""
    r = _for_matrix(width)
    terms, count = r.integers
    with r.loop(0, count, 2 * width) as i:
        parts = [(at, r.below(at, count)) for at in (i, r.integer("add", i, width))]
        sums = [constant(0, r.vector)] * (len(parts) * COLUMNS)
        with r.loop(0, terms, 1, sums) as k:
            row = r.integer("mul", k, count)
            entries = [_entries(r, dtype, r.integer("add", row, at), mask) for at, mask in parts]
            factors = [r.repeated(f"x{column}", k) for column in range(COLUMNS)]
            pairs = [(entry, x) for x in factors for entry in entries]
            sums[:] = [r.plus_product(s, *pair) for s, pair in zip(sums, pairs, strict=True)]
        for n, total in enumerate(sums):
            r.store(total, f"out{n // len(parts)}", *parts[n % len(parts)])
    return r


_ROUTINES: dict[str, Callable[[int, DType], _Routine]] = {
    "correlate": _correlate,
    "accumulate": _accumulate,
    "deposit": _deposit,
    "multiply": _multiply,
    "multiply_transposed": _multiply_transposed,
}


@functools.cache
def routine_text(name: str, width: int, dtype: DType) -> str:
    """A routine, for vectors of this width and a first source of this dtype."""
    return _ROUTINES[name](width, dtype).text()
