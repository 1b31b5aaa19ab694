"""A stand-in for a NumPy array, which carries what is done to it into a JAX trace.

NumPy hands it every ufunc and most functions. What depends on the data alone is computed by NumPy
there and then, so the data can be masked, sorted or converted in any way. Like an array and unlike
a tracer it can be written to, and its aliases and views see that.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from leafwise.functions import _numpy_rules as rules
from leafwise.functions._recording import RecordedNode, Recording, as_operand
from leafwise.programs import StandIn
from leafwise.tree import is_instance, kind_name

MAX_OBJECTS = 64
"""`np.array([a, b])` gives an array of stand-ins, each traced apart. This is room for a matrix of
rates, and too little for a curve."""

_METHODS = frozenset(
    """all any argmax argmin argsort clip conj conjugate cumprod cumsum dot max mean min nonzero
    prod ravel repeat round searchsorted squeeze std sum swapaxes take var""".split()  # noqa: SIM905
)
"""The methods of an array that are NumPy's function of the same name."""


class TracedArray(NDArrayOperatorsMixin, StandIn):
    """An array or a scalar, during one recording.

    Args:
        mask: This stands for `whole[mask]`, whose length would depend on a parameter. So it holds
            the whole, and can only be used entry by entry and assigned under the same mask.
    """

    __pandas_priority__ = 5000  # above a DataFrame's, so that `series * this` is left to us

    def __init__(
        self, recording: Recording, node: RecordedNode, mask: RecordedNode | None = None
    ) -> None:
        self._recording, self._node, self._mask = recording, node, mask

    def _read(self) -> RecordedNode:
        return self._node

    def _write(self, node: RecordedNode) -> None:
        self._node = node

    @property
    def node(self) -> RecordedNode:
        """What it holds now."""
        if self._mask:
            self._recording.refuse("how many entries a mask selects depends on a parameter")
        return self._read()

    # What NumPy calls.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out, *_), where = options.pop("out", [None]), options.pop("where", True)
        masks = {x._mask for x in inputs if isinstance(x, TracedArray) and x.ndim}
        mask = masks.pop() if len(masks) == 1 and method == "__call__" else None
        if mask and any(np.ndim(x) for x in inputs if not isinstance(x, TracedArray)):
            mask = None
        nodes = [x._read() if mask and isinstance(x, TracedArray) else self.of(x) for x in inputs]
        if all(node.is_known for node in nodes) and not mask:
            found = self._in_numpy(getattr(ufunc, method), *nodes, **options)
        else:
            found = self._wrapped(self._ufunc(ufunc, method, nodes, options), mask)
        if out is None:
            return found
        if not isinstance(out, TracedArray):
            if out.ndim or out.dtype == object:  # `total += this`, where total is a NumPy array
                return _written(out, found, where)
        elif out.ndim:
            if not np.can_cast(found.dtype, out.dtype, "same_kind"):
                raise TypeError(f"Cannot cast {found.dtype} to {out.dtype}.")
            if mask:
                out._write(found._read())
            else:
                out[...] = found if where is True else np.where(where, found, out)
            return out
        return found  # a scalar is never changed in place

    def _ufunc(self, ufunc: np.ufunc, method: str, nodes: list[RecordedNode], options: Any) -> Any:
        if method == "outer":
            nodes[0] = self.of(self._wrapped(nodes[0])[(..., *[None] * np.ndim(nodes[1].array))])
        elif method != "__call__" or options:
            self._recording.refuse(f"{ufunc.__name__} is called in a way that JAX lacks")
        if not (function := rules.for_ufunc(ufunc)):
            self._recording.refuse(f"JAX has no {ufunc.__name__}")
        given = (type(x.array) if _is_python(x.array) else x.dtype for x in nodes)
        dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
        return self._recording.apply(function, *map(self._cast, nodes, dtypes))

    def _cast(self, node: RecordedNode, dtype: np.dtype[Any]) -> RecordedNode:
        if node.dtype == dtype or _is_python(node.array):
            return node
        if node.is_known:
            return self._recording.node(np.asarray(node.array).astype(dtype))
        found: RecordedNode = self._recording.apply(rules.cast, node, dtype)
        return found

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.piecewise:
            return rules.piecewise(self._wrapped(self.of(args[0])), *args[1:], **options)
        if function in rules.READ_NO_NUMBERS:
            return self._in_numpy(function, *map(_blank, args), **options)
        if function in rules.GIVE_VIEWS and args[0] is self and not _has_traced(args[1:]):
            return self._view(lambda whole: whole._function(function, (whole, *args[1:]), options))
        return self._function(function, args, options)

    def _function(self, function: Any, args: Sequence[Any], options: Any) -> Any:
        def converted(x: Any) -> Any:
            if isinstance(x, list | tuple) and function in rules.TAKE_SEQUENCES:
                return [self.of(item) for item in x]
            is_data = hasattr(x, "__array__") or isinstance(x, list) or _has_traced([x])
            return self.of(x) if is_data and not isinstance(x, type | np.integer) else x

        if options.get("out") is not None:
            self._recording.refuse(f"{function.__name__} writes to out")
        args, options = list(map(converted, args)), {k: converted(x) for k, x in options.items()}
        leaves = jax.tree.leaves((args, options))
        if all(x.is_known for x in leaves if isinstance(x, RecordedNode)):
            return self._in_numpy(function, *args, **options)
        if not (ours := rules.for_function(function)):
            self._recording.refuse(f"JAX has no {function.__name__}")
        return self._wrapped(self._recording.apply(ours, *args, **options))

    def _in_numpy(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """A function of what is known. Its arrays come back as stand-ins, to be written to."""
        args, options = jax.tree.map(
            lambda x: x.array if isinstance(x, RecordedNode) else x, (args, options)
        )
        return jax.tree.map(
            lambda x: self._wrapped(self.of(x)) if isinstance(x, np.ndarray) else x,
            function(*args, **options),
        )

    def _wrapped(self, nodes: Any, mask: RecordedNode | None = None) -> Any:
        return jax.tree.map(lambda node: TracedArray(self._recording, node, mask), nodes)

    def of(self, value: Any) -> RecordedNode:
        """The node of anything that NumPy would take for an array."""
        return node_of(self._recording, value)

    # Indexing and views.

    def _index(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(self._index, index))
        if isinstance(index, slice):
            ends = index.start, index.stop, index.step
            return slice(*(x if x is None else operator.index(x) for x in ends))
        if index is None or index is Ellipsis or isinstance(index, int | np.integer):
            return index
        return self.of(index)

    def _is_mask(self, index: Any) -> bool:
        is_flags = isinstance(index, RecordedNode) and index.dtype == bool
        return is_flags and np.shape(index.array) == self.shape

    def __getitem__(self, index: Any) -> Any:
        index = self._index(index)
        if self._is_mask(index) and not index.is_known:
            return TracedArray(self._recording, self.node, index)
        found = self._picked(index)
        is_copy = any(isinstance(x, RecordedNode) for x in jax.tree.leaves(index)) or not np.ndim(
            found
        )
        return found if is_copy else self._view(lambda whole: whole._picked(index))

    def _picked(self, index: Any) -> Any:
        nodes = [x for x in jax.tree.leaves(index) if isinstance(x, RecordedNode)]
        if all(node.is_known for node in nodes):
            whole = self.node.array if self.node.is_known else _blank(self)
            # NumPy refuses an index that is out of range, where JAX would clip it.
            found = self._in_numpy(operator.getitem, whole, index)
            if self.node.is_known:
                return found
        return self._wrapped(self._recording.apply(rules.indexed, self.node, index))

    def _view(self, pick: Callable[["TracedArray"], "TracedArray"]) -> "TracedArray":
        return _TracedView(self, pick)

    def __setitem__(self, index: Any, value: Any) -> None:
        index, record = self._index(index), self._recording
        if self._is_mask(index) and not index.is_known:
            is_masked = isinstance(value, TracedArray) and value._mask is index
            if not is_masked and np.ndim(value):
                record.refuse("how many entries a mask selects depends on a parameter")
            values = self._cast(value._read() if is_masked else self.of(value), self.dtype)
            return self._write(
                self._cast(record.apply(jnp.where, index, values, self.node), self.dtype)
            )
        values = self._cast(self.of(value), self.dtype)
        if not all(x.is_known for x in jax.tree.leaves(index) if isinstance(x, RecordedNode)):
            return self._write(record.apply(rules.assigned, self.node, index, values))
        index = jax.tree.map(lambda x: x.array if isinstance(x, RecordedNode) else x, index)
        if self.node.is_known and values.is_known:
            changed = np.array(self.node.array)
            changed[index] = values.array
            return self._write(record.node(changed))
        # A selection from the new values compiles to less than a scatter does.
        new = self._wrapped(values)
        sources = np.full(self.shape, -1)
        sources[index] = np.arange(new.size).reshape(new.shape)
        if not np.array_equal(sources, np.arange(new.size).reshape(new.shape)):
            new = np.ravel(new)[np.maximum(sources, 0)] if new.ndim else new
            new = np.where(self._wrapped(self.of(sources >= 0)), new, self)
        return self._write(self._cast(self.of(new), self.dtype))

    # The rest of an array's interface.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.node.array))

    @property
    def ndim(self) -> int:
        return int(np.ndim(self._read().array))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._read().dtype

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> "TracedArray":
        return TracedArray(self._recording, self._read(), self._mask)

    __copy__ = to_numpy = copy
    values = property(copy)

    def __deepcopy__(self, memo: Any) -> "TracedArray":
        return self.copy()

    def flatten(self) -> Any:
        return np.ravel(self).copy()

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self._wrapped(self._cast(self._read(), np.dtype(dtype)), self._mask)

    def tolist(self) -> Any:
        if self.node.is_known:
            return np.asarray(self).tolist()
        return [row.tolist() for row in self] if self.ndim else self

    def item(self) -> Any:
        return self.reshape(()).tolist()

    def __getattr__(self, name: str) -> Any:
        # A ufunc on an array of objects calls the method of its own name on each.
        if name in _METHODS or (isinstance(vars(np).get(name), np.ufunc) and not self.ndim):
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"an array that is being traced has no {name!r}")

    def __len__(self) -> int:
        return len(_blank(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(np.shape(self._read().array))}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    # Where a value is needed.

    def _value(self) -> Any:
        if not self.node.is_known:
            self._recording.refuse("it needs the number itself, which depends on a parameter")
        return self.node.array

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if self.node.is_known or self.size > MAX_OBJECTS or dtype not in (None, object):
            return np.array(self._value(), dtype)
        objects = np.empty(self.shape, object)
        for index in np.ndindex(self.shape):
            objects[index] = self[index] if index else self
        return objects

    def __bool__(self) -> bool:
        if self.node.is_known or self.size != 1:
            return bool(self._value())
        condition = self.reshape(()) if self.ndim else self
        return self._recording.answer((condition if self.dtype == bool else condition != 0).node)

    def __float__(self) -> float:
        return float(self._value())

    def __complex__(self) -> complex:
        return complex(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __index__(self) -> int:
        return operator.index(self._value())

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(as_operand(self.node))


class _TracedView(TracedArray):
    """Some entries of another array, in some arrangement."""

    def __init__(self, base: TracedArray, pick: Callable[[TracedArray], TracedArray]) -> None:
        self._base, self._pick, self._seen = base, pick, base.node
        super().__init__(base._recording, pick(base).node)

    def _read(self) -> RecordedNode:
        if self._seen is not self._base.node:
            self._seen, self._node = self._base.node, self._pick(self._base).node
        return self._node

    def _write(self, node: RecordedNode) -> None:
        base = self._base
        places = self._pick(self._wrapped(self.of(np.arange(base.size).reshape(base.shape))))
        base[np.unravel_index(np.asarray(places), base.shape)] = self._wrapped(node)


# A function of `jax.numpy` is jitted, and so takes only pytrees. It then works on the tracer.
for _kind in (TracedArray, _TracedView):
    jax.tree_util.register_pytree_node(
        _kind, lambda array: ([array.__jax_array__()], None), lambda _, leaves: next(iter(leaves))
    )


def node_of(recording: Recording, value: Any) -> RecordedNode:
    """The node of anything that NumPy would take for an array."""
    if isinstance(value, TracedArray):
        return value.node
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
        return node_of(recording, value)
    if isinstance(value, list | tuple) and _has_traced(value):
        rows = [TracedArray(recording, node_of(recording, item)) for item in value]
        return node_of(recording, np.stack(rows))
    if isinstance(value, list | tuple | range) or is_instance(value, "pandas", "Series"):
        value = np.asarray(value)
    is_array = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic | jax.Array)
    if not (_is_python(value) or type(value) is bool or (is_array and value.dtype != object)):
        recording.refuse(f"a {kind_name(value)} does not do arithmetic as a NumPy array does")
    return recording.node(value)


def _is_python(value: Any) -> bool:
    """Python's numbers take on the dtype of whatever they meet."""
    return type(value) in (int, float, complex)


def _has_traced(values: Any) -> bool:
    return any(
        _has_traced(x)
        if isinstance(x, list | tuple)
        else isinstance(x, TracedArray | jax.core.Tracer)
        for x in values
    )


def _blank(value: Any) -> Any:
    """A NumPy array of the same shape and dtype, which takes no memory."""
    if not isinstance(value, TracedArray):
        return value
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _written(out: np.ndarray[Any, Any], found: Any, where: Any) -> Any:
    """After `out += this`. NumPy's array cannot hold a traced result, so its name is given ours."""
    if isinstance(found, TracedArray) and not found.node.is_known:
        return np.broadcast_to(found if where is True else np.where(where, found, out), out.shape)
    np.copyto(out, np.asarray(found), where=np.asarray(where))
    return out
