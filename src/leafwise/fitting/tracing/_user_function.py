"""Call a user's function on tracers, check what it returns, and explain what goes wrong."""

import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import is_container
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.functions import call
from leafwise.tree import is_numeric, is_quantity, kind_name, meaning_of, quoted, walk


def call_traced(
    function: Callable[..., Any],
    model: Any,
    args: Any,
    example: Callable[[], Sequence[Any]] | None,
) -> Any:
    """Call a user's function on tracers, and say what to change if it fails.

    `example` gives concrete arguments. Without any, the function must be written with JAX.
    """
    try:
        if example is None:
            return function(model, *args)
        named = {"": model} | {f"args[{i}]": arg for i, arg in enumerate(args)}
        return call(function, named, example=example)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        if (container := _container_at_fault(error)) is not None:
            raise _mixed_with_tracers(container) from error
        raise LeafwiseTypeError(
            f"The function cannot be traced: {str(error).splitlines()[0]}\n"
            "Use jax.numpy rather than numpy or math, and jnp.where rather than if. Floats and "
            "arrays in the model and in args are traced; ints, bools and strings are not."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        if "Tracer" in str(error) and (container := _container_at_fault(error)) is not None:
            raise _mixed_with_tracers(container) from error
        if found := re.search(
            r"(Series|DataFrame|DataArray)'> is not a valid JAX type", str(error)
        ):
            raise LeafwiseTypeError(
                f"The function hands a {found[1]} to jax.numpy, which takes only arrays.\nPass "
                "each column in args, where it becomes an array, or write the function with NumPy."
            ) from error
        if not isinstance(error, LeafwiseError) and re.search(
            "list|Series|pyarrow|JAX type|JAX value|masked array", str(error)
        ):
            error.add_note(
                "A rectangular list of numbers, a pandas Series, or a masked or big-endian array "
                "becomes a JAX array if it is passed in args. Use np.stack for a list of arrays, "
                "NaN rather than None, and .filled(np.nan) on a masked column of a table."
            )
        if re.search("Indexer must have integer|indices must be of integer", str(error)):
            error.add_note(
                "Masked or ragged integers reach the function as floats, with NaN for the gaps. "
                "For indices, pass array.filled(0) instead."
            )
        raise


def _mixed_with_tracers(container: Any) -> LeafwiseTypeError:
    kind = type(container)
    return LeafwiseTypeError(
        f"The function combines a {kind.__name__} of {kind.__module__.partition('.')[0]} with a "
        "traced value, which only arrays can do.\nPass each column in args, where it becomes an "
        "array, or use .to_numpy() on it in the function."
    )


def _container_at_fault(error: BaseException) -> Any:
    """The column or labelled array whose own method raised this, if one did."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_data = (owner for owner in owners if is_container(owner) and not is_quantity(owner))
    return next(is_data, None)


def residual_arrays(result: Any) -> dict[str, jax.Array]:
    """What a function has returned, by path, with each complex array as two real ones."""
    named: dict[str, jax.Array] = {}
    for leaf in walk(result, path="residuals").leaves():
        if is_container(leaf.value) and not meaning_of(leaf.value):
            raise _mixed_with_tracers(leaf.value)
        if not is_numeric(leaf.value) or jnp.result_type(leaf.value) == np.bool_:
            raise LeafwiseTypeError(
                f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                "Return only residuals: real or complex arrays, alone or in any container."
            )
        array = jnp.asarray(leaf.value)
        if jnp.iscomplexobj(array):
            named |= {f"{leaf.path}.real": array.real, f"{leaf.path}.imag": array.imag}
        else:
            named[leaf.path] = array
    if not any(array.size for array in named.values()):
        raise LeafwiseValueError(
            "The function returned no residuals.\n"
            "Check that the data are not empty, and that the function ends with a return."
        )
    return named
