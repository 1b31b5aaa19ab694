"""The model and arguments of a call: what is traced, and what varies from fit to fit."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from leafwise.data import (
    Labels,
    as_array,
    as_data,
    check_mapped_axes,
    is_container,
    is_padded,
    label_doubts,
    labelled_leaves,
    labels_of_mapped,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.programs import caller_has_x64, to_host
from leafwise.tree import (
    Node,
    check_not_narrowed,
    check_only_numbers,
    is_array,
    is_random_key,
    join,
    kind_name,
    quoted,
    walk,
)


class Input(NamedTuple):
    """One leaf of the model or the arguments, and the axis along which it varies by fit.

    Attributes:
        cast: The dtype in which the function gets integers that would wrap in their own.
    """

    path: str
    value: Any
    axis: int | None = None
    is_masked: bool = False
    cast: np.dtype[Any] | None = None

    @property
    def is_traced(self) -> bool:
        return is_array(self.value) or type(self.value) in (float, complex)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(np.shape(self.value)) if axis != self.axis)

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def dtype(self) -> Any:
        """The dtype in which the function gets it."""
        return self.own_dtype if self.cast is None else self.cast

    @property
    def own_dtype(self) -> Any:
        """The dtype in which JAX holds it, once anything masked has become NaN."""
        dtype = self.value.dtype if is_array(self.value) else np.dtype(type(self.value))
        if isinstance(self.value, jax.Array):
            return dtype
        if dtype.kind in "biu" and self.is_masked:
            dtype = np.dtype(float)
        return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


class PriorTerms(Protocol):
    """What priors add to a trace."""

    @property
    def data(self) -> list[Input]:
        """The numbers that they read."""

    def appended(
        self, outputs: jax.Array, leaves: Sequence[Any], data: Sequence[jax.Array], residuals: bool
    ) -> jax.Array:
        """The function's outputs with the priors of a model that has these leaves."""


class Inputs(NamedTuple):
    """A call, taken apart. `rows` is None unless it is a batch; `doubts` are warnings of it.

    Attributes:
        where: Which rows are to be fitted, if not all.
        limits: By the number of a leaf, each row's lower limits and then its upper ones.
    """

    model: list[Input]
    model_structure: Any
    args: list[Input]
    args_structure: Any
    rows: int | None
    doubts: tuple[str, ...] = ()
    allows_tracers: bool = False
    priors: PriorTerms | None = None
    where: Input | None = None
    limits: Mapping[int, Input] = MappingProxyType({})
    labels: Labels | None = None

    @property
    def row_labels(self) -> Labels:
        """Those of the data, or else default ones. A single fit has no axes."""
        if self.rows is None:
            return Labels.plain(())
        return self.labels or Labels.plain((self.rows,))

    def one_model(self) -> Any:
        """The model, with a stand-in of one fit's shape for each mapped leaf."""
        return self.model_structure.unflatten(
            leaf.value
            if leaf.axis is None
            else np.broadcast_to(np.ones((), leaf.own_dtype), leaf.row_shape)
            for leaf in self.model
        )


def take_apart(model: Any, args: Any, in_axes: Any, *, allows_tracers: bool = False) -> Inputs:
    """Check a call's model and arguments, and match `in_axes` to their leaves."""
    given, args = args, as_data(args)
    roots = [walk(model), *(walk(arg, path=f"args[{i}]") for i, arg in enumerate(args))]
    specs = _per_argument(in_axes, len(roots))
    groups = [_mapped(root, walk(spec)) for root, spec in zip(roots, specs, strict=True)]
    leaves = [
        x._replace(is_masked=is_array(x.value) and np.ma.is_masked(x.value))
        for group in groups
        for x in group
    ]
    for leaf in leaves:
        _check_leaf(leaf, allows_tracers)
    rows = None if in_axes is None else _count_rows(leaves)
    own = len(groups[0])
    for leaf in leaves[:own]:
        check_only_numbers(leaf.value, leaf.path)
    if jax.enable_x64.value and not (caller_has_x64() or allows_tracers):
        leaves = [*map(_in_float64, leaves[:own]), *map(_as_view, leaves[own:])]
    structures = jax.tree.structure(model), jax.tree.structure(args)
    mapped = {leaf.path: leaf.axis for leaf in leaves if leaf.axis is not None}
    labelled = labelled_leaves(tuple(given), "args") | (labelled_leaves(model) if mapped else {})
    doubts = (*check_mapped_axes(labelled, mapped), *label_doubts(labelled, mapped))
    inputs = Inputs(leaves[:own], structures[0], leaves[own:], structures[1], rows, doubts)
    return inputs._replace(allows_tracers=allows_tracers, labels=labels_of_mapped(labelled, mapped))


def _in_float64(leaf: Input) -> Input:
    """With x64 off, a JAX array is float32 by no choice of the user's. It must not limit a fit."""
    if isinstance(leaf.value, jax.Array) and leaf.value.dtype == np.float32:
        return leaf._replace(value=to_host(leaf.value).astype(float))
    return _as_view(leaf)


def _as_view(leaf: Input) -> Input:
    """JAX knows an array by identity, and may narrow the user's while a result still needs it."""
    return leaf._replace(value=leaf.value.view()) if type(leaf.value) is np.ndarray else leaf


def is_table(value: Any) -> bool:
    """Whether this is a container of several named columns or variables."""
    return is_container(value) and any(hasattr(value, name) for name in ("columns", "data_vars"))


def with_containers_read(inputs: Inputs) -> Inputs | None:
    """With arrays for the arguments that have no dtype but are not tables, such as Arrow's.

    None if there are none.
    """
    args = list(inputs.args)
    for i, leaf in enumerate(args):
        if is_container(leaf.value) and not is_table(leaf.value):
            array = as_array(leaf.value, quoted(leaf.path))
            args[i] = Input(leaf.path, array, is_masked=np.ma.is_masked(array))
            _check_leaf(args[i], inputs.allows_tracers)
    is_changed = any(new is not old for new, old in zip(args, inputs.args, strict=True))
    return inputs._replace(args=args) if is_changed else None


@contextlib.contextmanager
def explaining_gaps(inputs: Inputs) -> Iterator[None]:
    """Name the padding or the mask, if the function fails while it runs on data that have one."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # A check inside compiled code, such as an ODE solver's, fails in a callback.
        holders = [leaf for leaf in inputs.args if leaf.is_masked]
        if not holders or "callback" not in str(error).lower():
            raise
        gaps = "padding" if is_padded(holders[0].value) else "masked values"
        raise LeafwiseValueError(
            f"The function raised the error above. It sees the {gaps} of "
            f"{quoted(holders[0].path)} as NaN, which may be the cause.\nReplace those NaNs with "
            "valid numbers inside the function. For times, use t = jnp.where(jnp.isnan(t), "
            "jnp.nanmax(t), t). A point is still left out where its y is NaN."
        ) from error


def captured(consts: Sequence[Any], allows_tracers: bool) -> list[Input]:
    """The constants of a trace, which are the arrays that its function closes over."""
    # A NumPy constant is a view of the user's array, or a copy that JAX shares among traces.
    inputs = [
        Input("(closed over)", c if isinstance(c, jax.Array) else np.array(c)) for c in consts
    ]
    for leaf in inputs:
        _check_leaf(leaf, allows_tracers)
    return inputs


def _check_leaf(leaf: Input, allows_tracers: bool) -> None:
    """Refuse a value that a compiled fit cannot take as it is."""
    if isinstance(leaf.value, jax.core.Tracer):
        if allows_tracers:
            return
        raise LeafwiseTypeError(
            f"{quoted(leaf.path)} is being traced, but a fit cannot run under jit, vmap or grad.\n"
            "Use leafwise.solve there. Or call it directly: it compiles itself, and in_axes makes "
            "a batch."
        )
    if is_array(leaf.value):
        check_not_narrowed(leaf.value, leaf.path)
    if isinstance(leaf.value, jax.Array) and leaf.value.is_deleted():
        raise LeafwiseValueError(
            f"{quoted(leaf.path)} has been released or donated.\nPass an array that is still alive."
        )


def _per_argument(in_axes: Any, count: int) -> Sequence[Any]:
    if not isinstance(in_axes, tuple | list):
        if in_axes is None or _is_axis(in_axes):
            return [in_axes] * count
    elif len(in_axes) == count:
        return in_axes
    raise LeafwiseValueError(
        f"in_axes is {in_axes!r}, but needs {count} entries: one for the model, then one for each "
        f"of args.\nFor example, {(None,) * (count - 1) + (0,)} maps over the last of them."
    )


def _is_axis(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _mapped(node: Node, spec: Node) -> list[Input]:
    node, spec = node.unwrapped, spec.unwrapped
    name = quoted(node.path) if node.path else "the model"
    if spec.value is None:
        return [Input(leaf.path, leaf.value) for leaf in node.leaves()]
    if spec.is_leaf:
        if not _is_axis(spec.value):
            raise LeafwiseTypeError(
                f"in_axes gives {spec.value!r} for {name}.\nGive an integer axis, or None."
            )
        _check_even(node.value, spec.value, name)
        return [_along(leaf, int(spec.value), alone=node.is_leaf) for leaf in node.leaves()]
    for step in sorted(node.children.keys() ^ spec.children.keys()):
        raise LeafwiseValueError(
            f"in_axes and {name} differ at {quoted(join(node.path, step))}.\n"
            "Give one axis for the whole of it, or a tree of the same structure."
        )
    return [x for step, child in node.children.items() for x in _mapped(child, spec.children[step])]


def _check_even(value: Any, axis: int, name: str) -> None:
    if type(value) in (list, tuple) and axis == 0:
        lengths = {
            len(row) for row in value if isinstance(row, list) or (is_array(row) and row.ndim)
        }
        if len(lengths) > 1:
            raise LeafwiseValueError(
                f"in_axes maps over {name}, which holds arrays of lengths {min(lengths)} to "
                f"{max(lengths)}.\nIf each is the data of one fit, pass leafwise.ragged of the "
                "list."
            )


def _along(leaf: Node, axis: int, *, alone: bool) -> Input:
    found = Input(leaf.path, leaf.value)
    if (
        not found.is_traced
        and not alone
        and not (is_container(leaf.value) or hasattr(leaf.value, "__array__"))
    ):
        return found
    check_only_numbers(leaf.value, leaf.path)
    value = as_array(leaf.value, quoted(leaf.path)) if is_container(leaf.value) else leaf.value
    if not is_array(value) or is_random_key(value):
        raise LeafwiseTypeError(
            f"in_axes maps over {quoted(leaf.path)}, which is a {kind_name(leaf.value)}.\n"
            "Pass an array of numbers with a row for each fit, or give it the axis None."
        )
    if not -value.ndim <= axis < value.ndim:
        raise LeafwiseValueError(
            f"in_axes maps over axis {axis} of {quoted(leaf.path)}, which has shape "
            f"{value.shape}.\nGive an axis that it has, or None."
        )
    return Input(leaf.path, value, axis % value.ndim)


def _count_rows(leaves: Sequence[Input]) -> int:
    sizes = [(leaf.path, leaf.value.shape[leaf.axis]) for leaf in leaves if leaf.axis is not None]
    if not sizes:
        raise LeafwiseValueError(
            "in_axes maps over no array.\nGive some argument an axis, or leave in_axes out."
        )
    first, rows = sizes[0]
    for path, size in sizes:
        if size != rows:
            raise LeafwiseValueError(
                f"{quoted(path)} has {size} rows along its mapped axis, but {quoted(first)} has "
                f"{rows}.\nGive every mapped array one row for each fit, or correct in_axes."
            )
    return int(rows)
