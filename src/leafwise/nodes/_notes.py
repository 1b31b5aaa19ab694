"""What leafwise writes on an instance. None of it is ever a leaf, or saved."""

import copyreg
import sys
from collections.abc import Callable
from typing import Any

ROLES = "_leafwise_roles"
"""`{name: is_static}` for attributes of a rebuilt object whose values suggest the other role."""

DERIVED = "_leafwise_derived"
"""The values that `@derived` properties remember."""

# An object with only slots has no room for a note and takes no weak reference. So this table holds
# on to it, which keeps its id from being reused, until nothing else does.
_slotted: dict[int, tuple[Any, dict[str, bool]]] = {}
_sweep_at = _FIRST_SWEEP = 64
"""The size at which unused objects are next dropped. It doubles, so sweeps cost O(1) for each."""


def read_roles(obj: Any) -> dict[str, bool] | None:
    """The roles noted on `obj`, if any."""
    if hasattr(obj, "__dict__"):
        roles: dict[str, bool] | None = vars(obj).get(ROLES)
        return roles
    return _slotted.get(id(obj), (None, None))[1]


def write_roles(obj: Any, roles: dict[str, bool]) -> None:
    """Note roles on `obj`."""
    global _sweep_at
    if hasattr(obj, "__dict__"):
        vars(obj)[ROLES] = roles
        return
    if len(_slotted) >= _sweep_at:
        unused = _references((object(), {}))
        for key, entry in list(_slotted.items()):
            if _references(entry) <= unused:
                _slotted.pop(key, None)
        _sweep_at = max(_FIRST_SWEEP, 2 * len(_slotted))
    _slotted[id(obj)] = obj, roles
    if type(obj) not in copyreg.dispatch_table:
        copyreg.pickle(type(obj), _reduce_with_roles)


def _reduce_with_roles(obj: Any) -> Any:
    """Make pickles and copies carry a note that is kept outside the object."""
    reduced, roles = obj.__reduce_ex__(2), read_roles(obj)  # the first protocol that knows slots
    if not roles or isinstance(reduced, str):
        return reduced
    return _make_with_roles, (roles, *reduced[:2]), *reduced[2:]


def _make_with_roles(roles: dict[str, bool], make: Callable[..., Any], args: Any) -> Any:
    obj = make(*args)
    write_roles(obj, roles)
    return obj


def _references(entry: tuple[Any, dict[str, bool]]) -> int:
    return sys.getrefcount(entry[0])
