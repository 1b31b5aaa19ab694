"""`export` and `load_export`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise.checkpoint import PathLike, Schema, as_path
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _require
from leafwise.exports._compatibility import Origin
from leafwise.exports._format import Export, ExportedArgument, read_export, write_export
from leafwise.exports._function import ExportedFunction
from leafwise.exports._symbols import check_one_scope, has_symbols
from leafwise.plans import stage
from leafwise.tree import plain_numpy, quoted, walk


def export(path: PathLike, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Write the program of one call to a file, to be run without the function's source.

    The file holds the arguments' paths, shapes, dtypes and static values, and not their arrays.
    What the function closes over is part of the program. It is saved as safely as a checkpoint.
    Needs the extra `export`.

    Args:
        path: Where to write. A file that is there already is replaced.
        f: A `compile_tree` function, or a plain one that `compile_tree` would take.
        *args: An example of the call, in which a `jax.ShapeDtypeStruct` can stand for any array.
            Lengths from `jax.export.symbolic_shape` are left open, for each call to choose.
        **kwargs: Its keyword arguments.
    """
    target = as_path(path)
    _require("flatbuffers", "export")
    check_one_scope(args, kwargs)
    staged = stage(f, args, kwargs)
    slots = {name: [leaf.path for leaf in leaves] for name, leaves in staged.inputs.items()}
    arguments = [
        ExportedArgument(Schema.of(name, value, slots.get(name, [])), staged.keywords.get(name))
        for name, value in staged.arguments.items()
    ]
    leaves = walk(staged.result, path="result").leaves()
    outputs = [leaf.path for leaf in leaves if isinstance(leaf.value, jax.ShapeDtypeStruct)]
    result = Schema.of("result", staged.result, outputs)
    for fixed in result.fixed_arrays:
        raise LeafwiseTypeError(
            f"{quoted(fixed)} is an array inside a static value, which an exported function cannot "
            "return.\nLeave that value out of the result, and share it with leafwise.save."
        )

    # The file's order is that of the call, and the trace's is that of the signature.
    inputs = [leaf for name in staged.arguments for leaf in staged.inputs.get(name, ())]

    def flat(*arrays: Any) -> list[Any]:
        given = dict(zip(inputs, arrays, strict=True))
        traced = (given[leaf] for leaves in staged.inputs.values() for leaf in leaves)
        return jax.tree.leaves(staged.jitted(*traced))

    flat.__name__ = staged.name
    try:
        exported = jax.export.export(jax.jit(flat))(*(_unplaced(leaf.value) for leaf in inputs))
        program = bytes(exported.serialize())
    except (NotImplementedError, ValueError) as error:
        if any(has_symbols(leaf.value) for leaf in inputs) and "callback" not in str(error):
            raise LeafwiseValueError(
                f"JAX cannot export {staged.name} for symbolic shapes: {str(error).splitlines()[0]}"
                "\nLet each symbol be a whole length of some argument, or use fixed shapes."
            ) from error
        raise LeafwiseValueError(
            f"JAX cannot export {staged.name}: {str(error).splitlines()[0]}\nAn exported function "
            "cannot call back into Python, as jax.debug.print, pure_callback and equinox.error_if "
            "do, or into another library's compiled code. Export a version without those; a "
            "library's checks often have a switch, such as tinygp's assume_sorted=True."
        ) from error
    origin = Origin.here(exported.platforms)
    write_export(target, Export(staged.name, origin, arguments, result, program))


def load_export(path: PathLike) -> Callable[..., Any]:
    """The function that `export` wrote. Calling it runs code from the file, so trust its author.

    Call it as the original was called at export, with any values of the same shapes and dtypes.
    An object may be given as a dict of its fields, and static values may be left out. Objects in
    the result are dicts of their fields. Its `repr` lists what it takes and returns.

    The version of JAX that wrote the file always runs it, and a later one does for six months.
    Anything else is refused. Needs the extra `export`.
    """
    file = as_path(path)
    _require("flatbuffers", "export")
    return ExportedFunction(read_export(file), file)


def _unplaced(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type without its devices, which the reader's machine need not have."""
    if isinstance(array, np.ndarray):
        array = plain_numpy(array)
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=getattr(array, "weak_type", False))
