"""Turn stored data into leaves of the right kind, on the right devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from leafwise.checkpoint._dtypes import Host, is_number, parse_dtype
from leafwise.checkpoint._outline import ABSENT, Array, Entry
from leafwise.checkpoint._reading import Checkpoint, batches, listing
from leafwise.errors import LeafwiseValueError
from leafwise.tree import quoted

_ARRAYS_PER_PUT = 64
"""Few enough that JAX's temporary objects die before they can set off a full garbage collection."""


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
    unread = [array for array in places if array.value is ABSENT]
    made = {array: array.value for array in places if array.value is not ABSENT}
    for array, value in _moved(made, places).items():
        array.value = value
    # In batches, so that the host's copy of one is freed before the next is read.
    for batch in batches((array, array.nbytes) for array in unread):
        shardings = {array: _spread(places[array]) for array in batch}
        for array, value in _moved(checkpoint.read(shardings), places).items():
            array.value = (_as_jax if places[array].in_jax else _as_numpy)(array, value)


def _as_numpy(array: Array, host: Host) -> Any:
    if array.big_endian:
        host = host.byteswap(inplace=True).view(host.dtype.newbyteorder(">"))
    return host[()] if array.kind == "numpy_scalar" else host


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


def _moved(data: dict[Array, Any], places: Mapping[Array, Place]) -> dict[Array, Any]:
    moved = {}
    by_target: dict[Any, list[Array]] = {}
    for array, value in data.items():
        place = places[array]
        if not place.in_jax:
            moved[array] = np.array(value) if isinstance(value, jax.Array) else value
        elif _spread(place) is None or isinstance(value, jax.Array):
            by_target.setdefault(place.where, []).append(array)
        else:
            piece = np.asarray(value).__getitem__
            moved[array] = jax.make_array_from_callback(
                value.shape, place.where, piece, value.dtype
            )
    for where, arrays in by_target.items():
        for start in range(0, len(arrays), _ARRAYS_PER_PUT):
            some = arrays[start : start + _ARRAYS_PER_PUT]
            moved.update(zip(some, jax.device_put([data[a] for a in some], where), strict=True))
    return moved


def _as_jax(array: Array, value: Any) -> Any:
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
