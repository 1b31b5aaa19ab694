"""Turn stored data into leaves of the right kind, on the right devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from leafwise.checkpoint._dtypes import is_number, parse_dtype
from leafwise.checkpoint._outline import ABSENT, Array, Entry
from leafwise.checkpoint._reading import Checkpoint, listing
from leafwise.errors import LeafwiseValueError
from leafwise.tree._walk import quoted


class Place(NamedTuple):
    """Where an array is to go: into NumPy, or into JAX on a device or sharding (None: default)."""

    in_jax: bool
    where: Any = None


def place_for(stored: Array, wanted: Entry | None, device: Any) -> Place:
    """The place that the leaf of `like` and the `device` argument ask for."""
    like = wanted.value if isinstance(wanted, Array) else None
    if isinstance(like, np.ndarray | np.generic) and not stored.key:
        return Place(in_jax=False)
    if isinstance(like, jax.core.Tracer):
        sharding = None
    elif isinstance(like, jax.Array):
        sharding = like.sharding if like.committed else None
    else:
        sharding = getattr(like, "sharding", None)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        sharding = None  # an abstract mesh, from eval_shape, has no devices
    asked = isinstance(like, jax.Array) or sharding is not None
    if stored.kind == "jax" or (asked and is_number(stored.dtype)):
        return Place(True, sharding if device is None else device)
    return Place(in_jax=False)


def load_arrays(checkpoint: Checkpoint, places: Mapping[Array, Place]) -> None:
    """Give each array its value, in its place. Those that a migration has made are only moved."""
    _check_places(places)
    unread = {a: _spread(place) for a, place in places.items() if a.value is ABSENT}
    data = checkpoint.read(unread)
    for array, place in places.items():
        if array not in unread:
            array.value = _moved(array.value, place)
        elif place.in_jax:
            array.value = _restore_type(array, _moved(data.pop(array), place))
        else:
            host = data.pop(array)
            if array.big_endian:
                host = host.astype(host.dtype.newbyteorder(">"))
            array.value = host[()] if array.kind == "numpy_scalar" else host


def _spread(place: Place) -> Any:
    """The sharding to read into directly, when no single device is to hold the whole."""
    several = isinstance(place.where, Sharding) and place.where.num_devices > 1
    return place.where if several else None


def _check_places(places: Mapping[Array, Place]) -> None:
    in_jax = [array for array, place in places.items() if place.in_jax]
    dtypes = {parse_dtype(array.dtype) for array in in_jax}
    narrowed = {dtype.name for dtype in dtypes if jax.dtypes.canonicalize_dtype(dtype) != dtype}
    if narrowed:
        paths = listing([array.path for array in in_jax if array.dtype in narrowed])
        raise LeafwiseValueError(
            f"With x64 off, JAX would narrow the {' and '.join(sorted(narrowed))} data of {paths}."
            '\nEnable x64 with jax.config.update("jax_enable_x64", True), or load into NumPy '
            "arrays with like= and cast them yourself."
        )
    for array in in_jax:
        if isinstance(sharding := places[array].where, Sharding):
            try:
                if isinstance(sharding, NamedSharding):
                    sharding.check_compatible_aval(array.visible_shape)
                sharding.shard_shape(array.visible_shape)
            except (ValueError, IndexError) as error:
                raise LeafwiseValueError(
                    f"{quoted(array.path)} has shape {array.visible_shape}, which {sharding} "
                    "cannot divide.\nGive each leaf a sharding that suits it, in like=."
                ) from error


def _moved(data: Any, place: Place) -> Any:
    if not place.in_jax:
        return np.array(data) if isinstance(data, jax.Array) else data
    if isinstance(data, jax.Array) or _spread(place) is None:
        return jax.device_put(data, place.where)
    return jax.make_array_from_callback(data.shape, place.where, data.__getitem__, data.dtype)


def _restore_type(array: Array, value: Any) -> Any:
    if array.key:
        try:
            return jax.random.wrap_key_data(value, impl=array.key)
        except (ValueError, TypeError) as error:
            raise LeafwiseValueError(
                f"{quoted(array.path)} holds keys of the generator {array.key!r}, which this JAX "
                "cannot rebuild.\nLoad it with the version of JAX that saved it."
            ) from error
    if array.weak:
        # A weak type decides later promotions, and only the primitive can set one on an array.
        convert = jax.lax.convert_element_type_p.bind
        return convert(value, new_dtype=value.dtype, weak_type=True, sharding=None)
    return value
