"""Whether two runs gave the same result, up to rounding."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseError
from leafwise.tree import (
    Difference,
    Node,
    can_change,
    compare,
    diff,
    entry_name,
    host_numbers,
    is_numeric,
    same_static,
    walk,
)

_ULPS = 16
"""Units in the last place of the largest value that any entry may be off by."""


class RoundingAllowance(NamedTuple):
    """Entries may differ by `eps ** power` of their size, and by a few `eps` of the `scale`.

    The size is that of the array's largest entry if `is_normwise`, and otherwise the entry's own.
    """

    power: float = 0.8
    scale: float = 0.0
    is_normwise: bool = False


def loose_allowance(inputs: Sequence[Any]) -> RoundingAllowance:
    """For programs that round differently: a result near 0 is only as exact as the inputs."""
    arrays = (host_numbers(value) for value in inputs)
    sizes = [_largest(array) for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    # Fusion and reordered sums may cost most of the digits, and a real fault costs them all.
    return RoundingAllowance(0.4, max(sizes, default=0.0), is_normwise=True)


def disagreement(left: Any, right: Any, allowance: RoundingAllowance) -> str:
    """The first place where two results differ, such as `result.mean: 9.0 against 16.0`."""

    def leaves(first: Node, second: Node) -> Iterator[Difference]:
        if not (is_numeric(first.value) and is_numeric(second.value)):
            # Two runs make two objects, which differ without that meaning anything.
            if not can_change(first.value) and not same_static(first.value, second.value):
                yield Difference(first.path, "value", first.value, second.value)
            return
        a, b = host_numbers(first.value), host_numbers(second.value)
        if a.shape != b.shape:
            yield Difference(first.path, "shape", a.shape, b.shape)
        elif (wrong := np.flatnonzero(~_close(a, b, allowance))).size:
            at = int(wrong[0])
            yield Difference(entry_name(first.path, a.shape, at), "value", a.item(at), b.item(at))

    found = next(compare(walk(left, path="result"), walk(right, path="result"), leaves), None)
    return "" if found is None else f"{found.path}: {found.left} against {found.right}"


def same_contents(left: Any, right: Any) -> bool:
    """Whether two values of an ignored attribute, which may be anything, hold the same."""
    try:
        return not any(
            d.kind != "value" or not _is_opaque(d.left, d.right) for d in diff(left, right)
        )
    except LeafwiseError:  # a cycle, or a dict whose keys cannot be sorted
        return repr(left) == repr(right)


def _is_opaque(left: Any, right: Any) -> bool:
    kind: Any = type(left)
    return kind.__eq__ is object.__eq__ and kind is type(right)


def _largest(array: np.ndarray[Any, Any]) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _close(a: Any, b: Any, allowance: RoundingAllowance) -> np.ndarray[Any, Any]:
    inexact = [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if not inexact:
        return np.asarray(a == b)
    eps = max(float(jnp.finfo(dtype).eps) for dtype in inexact)  # type: ignore[no-untyped-call]
    a, b = (x.astype(np.complex128) for x in (a, b))
    floor = _ULPS * eps * max(allowance.scale, _largest(a))
    floor += eps**allowance.power * _largest(a) if allowance.is_normwise else 0
    return np.asarray(np.isclose(a, b, rtol=eps**allowance.power, atol=floor, equal_nan=True))
