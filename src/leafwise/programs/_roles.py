"""What a caller of native code needs to know before any is generated."""

import enum


class Role(enum.Enum):
    """How an input of a trace, written for one row, is supplied to many lanes.

    Attributes:
        SHARED: One array for all lanes.
        ROW: An array `(rows, *shape)`, of which lane `i` reads row `rows[i]`.
        LANE: A small array `(*shape, lanes)`, given at each call.
        IDENTITY: An identity matrix, which is not passed. Its zeros are structural: a product
            with one is zero whatever the other factor, and costs nothing.
    """

    SHARED = enum.auto()
    ROW = enum.auto()
    LANE = enum.auto()
    IDENTITY = enum.auto()


class Unsupported(Exception):
    """A trace cannot run as native code. The message finishes "XLA was used because ..."."""


class Faulty(Unsupported):
    """Native code should have run a trace, but it raised an error or gave another answer."""
