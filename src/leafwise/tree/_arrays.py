"""Leaves as arrays, never narrowed in silence."""

from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._meaning import meaning_of
from leafwise.tree._walk import IsLeaf, Node, flatten, quoted, walk
from leafwise.tree._wrappers import is_wrapper, unit_phrase

T = TypeVar("T")

NUMPY_TYPES = (np.ndarray, np.generic)
PYTHON_NUMBERS = (bool, int, float, complex)

_ALIGNMENT = 64
"""XLA's CPU backend borrows a buffer that is aligned to this many bytes, and copies any other."""


def is_array(value: Any) -> bool:
    """Whether this is a JAX array, a tracer, or a NumPy array or scalar of numbers."""
    if isinstance(value, NUMPY_TYPES):
        kind = value.dtype.kind  # "V" covers bfloat16 and its relatives
        return kind in "biufc" or (kind == "V" and bool(jnp.issubdtype(value.dtype, jnp.number)))
    return isinstance(value, jax.Array)


def is_numeric(value: Any) -> bool:
    """Whether this is an array or a Python number."""
    return is_array(value) or isinstance(value, PYTHON_NUMBERS)


def is_concrete(value: Any) -> bool:
    """Whether this is a JAX array with buffers of its own, not a tracer."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_released(value: Any) -> bool:
    """Whether this is a JAX array that has been released or donated."""
    return is_concrete(value) and value.is_deleted()


def check_not_released(value: Any, path: str) -> None:
    """Refuse an array whose data is gone."""
    if is_released(value):
        raise LeafwiseValueError(
            f"{quoted(path)} has been released or donated, so its data is gone.\n"
            "Use the result of the call it was donated to, or pass it to release as keep."
        )


def check_only_numbers(value: Any, path: str) -> None:
    """Refuse a value with a unit, or anything else that JAX would drop. A mask becomes NaN."""
    if meaning := meaning_of(value):
        raise meaning.refusal(quoted(path))


def check_not_narrowed(value: Any, path: str) -> None:
    """Refuse a number or array that JAX would change on the way in.

    A Python float may narrow. So may NumPy's subclass of it, which a fit turns such a start into.
    """
    if isinstance(value, float):
        return
    if isinstance(value, int):
        held = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
        if not np.iinfo(held).min <= value <= np.iinfo(held).max:
            raise _narrowed(path, f"an integer that does not fit in {held}", "float")
        return
    if type(value) is not np.ndarray and isinstance(value, np.ndarray):
        check_only_numbers(value, path)
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.itemsize < 8:
        return
    dtype = dtype.newbyteorder("=")
    if dtype.type in (np.longdouble, np.clongdouble) and dtype not in (np.float64, np.complex128):
        raise LeafwiseTypeError(
            f"{quoted(path)} is {dtype}, which JAX cannot hold.\nCast it to 64 bits with .astype."
        )
    held = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if held == dtype:
        return
    if dtype.kind in "fc":
        raise _narrowed(path, f"{dtype}, which JAX would narrow to {held}", str(held))
    limits, values = np.iinfo(held), np.asanyarray(value)
    if values.size and (values.min() < limits.min or values.max() > limits.max):
        found = f"{dtype}, with values that do not fit in {held}"
        raise _narrowed(path, found, "float32", after=", after taking off any large offset")


def _narrowed(path: str, found: str, target: str, after: str = "") -> LeafwiseValueError:
    enable = 'Enable x64 with jax.config.update("jax_enable_x64", True), or cast'
    fix = "Cast" if jax.enable_x64.value else enable
    return LeafwiseValueError(f"{quoted(path)} is {found}.\n{fix} it to {target} yourself{after}.")


def plain_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array as JAX takes it: native byte order, and NaN for what is masked."""
    if np.ma.is_masked(value):
        floating = value.dtype if value.dtype.kind in "fc" else jnp.result_type(float)
        value = value.astype(floating).filled(np.nan)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def host_numbers(value: Any) -> np.ndarray[Any, Any]:
    """The numbers of a leaf in NumPy, for comparing. Those of a random key are its bits."""
    return plain_numpy(jax.random.key_data(value) if is_random_key(value) else value)


def aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    """Empty memory that JAX's CPU backend adopts without a copy."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def as_arrays(tree: T) -> T:
    """A copy of `tree` whose Python and NumPy numbers are strongly typed JAX arrays.

    Masked entries become NaN, and leaves that are not numbers stay as they are. With x64 off,
    64-bit floating arrays and integers that do not fit are refused; Python floats narrow. An array
    that would lose its unit, as Astropy's would, is refused too.
    """
    leaves, structure = flatten(tree)
    return cast(T, structure.unflatten([_as_array(leaf.value, leaf.path) for leaf in leaves]))


def _as_array(value: Any, path: str) -> Any:
    """One leaf of `as_arrays`."""
    if not is_numeric(value):
        return value
    check_not_released(value, path)
    if not isinstance(value, jax.core.Tracer):
        check_not_narrowed(value, path)
    if isinstance(value, jax.Array):
        is_weak = jax.typeof(value).weak_type
        return jax.lax.convert_element_type(value, value.dtype) if is_weak else value
    array = plain_numpy(value)
    return jnp.array(array, dtype=jax.dtypes.canonicalize_dtype(array.dtype))


def sum_leaves(tree: Any, is_leaf: IsLeaf = None) -> jax.Array:
    """The sum of all elements of all leaves, as a scalar; zero if there are none. Traceable.

    Quantities must all have one unit, and the sum is a bare number in it. A container for
    which `is_leaf` is true counts as one array, so it must be a list or tuple of numbers, or a
    quantity. Any other is refused by its path. If every leaf holds integers, so does the sum, which
    then wraps round on overflow as `jnp.sum` does.
    """
    arrays = []
    leaves = [inner for leaf in walk(tree, is_leaf).leaves() for inner in _summands(leaf)]
    for leaf in leaves:
        units = ["" if node.unit is None else node.unit for node in (leaves[0], leaf)]
        if units[0] != units[1]:
            first, this = map(unit_phrase, units)
            raise LeafwiseValueError(
                f"{quoted(leaf.path)} is {this}, but {quoted(leaves[0].path)} is {first}.\n"
                "Convert them to one unit. To add the bare numbers, pass jax.tree.leaves(tree)."
            )
        if not is_numeric(leaf.value) or is_random_key(leaf.value):
            raise LeafwiseTypeError(
                f"{quoted(leaf.path)} is a {kind_name(leaf.value)}, which cannot be summed.\n"
                "Leave it out of the tree, or make it static."
            )
        check_not_released(leaf.value, leaf.path)
        on_device = isinstance(leaf.value, jax.Array)
        arrays.append(leaf.value if on_device else _as_array(leaf.value, leaf.path))
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    integers = [x for x in arrays if not jnp.issubdtype(x.dtype, jnp.inexact)]
    if not floats:
        return _total(integers) if integers else jnp.zeros(())
    dtype = jnp.result_type(*{x.dtype for x in floats})
    total = _total([x.astype(dtype) for x in floats])
    if not integers:
        return total
    # The sum as integers is exact unless it has wrapped round, which the sum as floats shows.
    exact, rounded = _total(integers), _total([x.astype(float) for x in integers])
    has_wrapped = jnp.abs(rounded - exact) > 2.0 ** (8 * exact.dtype.itemsize - 1)
    return total + jnp.where(has_wrapped, rounded, exact).astype(dtype)


def _total(arrays: list[jax.Array]) -> jax.Array:
    return sum(map(jnp.sum, arrays[1:]), jnp.sum(arrays[0]))


def _summands(leaf: Node) -> list[Node]:
    """A leaf, or the numbers in a sequence or wrapper that `is_leaf` has made one."""
    is_array_like = isinstance(leaf.value, list | tuple) or is_wrapper(leaf.value)
    return walk(leaf.value, path=leaf.path).leaves() if is_array_like else [leaf]


def is_random_key(value: Any) -> bool:
    """Whether this is an array of typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def kind_name(value: Any) -> str:
    """What a leaf is, for messages: 'int32 array', 'random key', 'str'."""
    if is_random_key(value):
        return "random key"
    if isinstance(value, jax.Array | np.ndarray):
        return f"{value.dtype} array"
    return type(value).__name__
