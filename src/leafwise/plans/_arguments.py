"""Name the arguments of a call, and tell the static ones from the traced."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import (
    NUMPY_TYPES,
    PLAIN_TYPES,
    Node,
    check_static,
    fingerprint,
    join,
    key_step,
    plain_numpy,
    quoted,
    walk,
)

_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)


class CallLabel(NamedTuple):
    """What identifies a call, apart from the contents of its traced arguments."""

    traced_paths: tuple[str, ...]
    static_paths: tuple[str, ...]
    statics: tuple[Any, ...] = ()
    fingerprints: tuple[Any, ...] = ()


class Form:
    """One way to call a function: so many positional arguments, and these keywords.

    Arguments are put in the order of the signature, so forms that mean the same share plans.

    Attributes:
        label: The label of every call, if the form has no static arguments.
        is_plain: Whether the traced arguments are just the positional ones.
        donated: The positions of the donated arguments among the traced ones.
        paths: Of each argument in the order of the call, then of the static ones left at defaults.
        defaults: The values of those last.
        traced_at: Where each traced argument is in `paths`.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        static: frozenset[str],
        donated: frozenset[str],
        count: int,
        *keywords: str,
    ) -> None:
        self._count, self._keywords = count, keywords
        found = _bind(signature, count, keywords)
        # A static argument left at its default is the same program as one given that value.
        defaults = {
            name: p.default
            for name, p in signature.parameters.items()
            if name in static and p.default is not p.empty and name not in found
        }
        self.defaults = tuple(defaults.values())
        found |= {name: (i, {name}) for i, name in enumerate(defaults, count + len(keywords))}
        traced = {path: i for path, (i, names) in found.items() if not names & static}
        statics = {path: found[path][0] for path in sorted(found.keys() - traced.keys())}
        self.traced_at, self._static = tuple(traced.values()), tuple(statics.values())
        self.paths = tuple(sorted(found, key=lambda path: found[path][0]))
        self.label = CallLabel(tuple(traced), tuple(statics))
        self.is_plain = not keywords and not statics
        self.donated = tuple(i for i, path in enumerate(traced) if found[path][1] & donated)

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], CallLabel]:
        """The traced arguments, and the label that holds the static ones."""
        pick = (*args, *kwargs.values(), *self.defaults).__getitem__
        statics = tuple(map(pick, self._static))
        kinds = tuple(map(type, statics))
        if not PLAIN_TYPES.issuperset(kinds):
            for path, value in zip(self.label.static_paths, statics, strict=True):
                check_static(value, f"The static argument {quoted(path)}")
            kinds = tuple(map(fingerprint, statics))
        return tuple(map(pick, self.traced_at)), CallLabel._make((*self.label[:2], statics, kinds))

    split_whole = split
    """As `split`, but no subclass takes leaves out: the arguments are the caller's own objects."""

    def call(self, fn: Callable[..., Any], traced: Iterable[Any], statics: Iterable[Any]) -> Any:
        """Call `fn` in this form."""
        by_position = dict(zip((*self.traced_at, *self._static), (*traced, *statics), strict=True))
        values = [by_position[i] for i in range(len(by_position))]
        named = dict(zip(self._keywords, values[self._count :], strict=False))
        return fn(*values[: self._count], **named)

    def call_whole(
        self, fn: Callable[..., Any], traced: Sequence[Any], statics: Iterable[Any]
    ) -> Any:
        """As `call`, for arguments that have all their leaves. They are passed on as they are."""
        return self.call(fn, traced, statics)

    def finish(self, result: Any) -> Any:
        """What the function returned, from what `call` did."""
        return result


def forms_of(
    fn: Any, static_argnames: Any = (), donate_argnames: Any = (), make: Callable[..., Form] = Form
) -> Callable[..., Form]:
    """A function from the number of positional arguments and the keywords to their form."""
    if not callable(fn):
        raise LeafwiseTypeError(
            f"Expected a function, but got {type(fn).__name__}.\n"
            "Pass the function first, and any options by keyword."
        )
    try:
        signature = inspect.signature(fn)
    except ValueError:  # some built-in functions have none
        signature = _ANY_CALL
    static = _checked_names(static_argnames, "static_argnames", signature)
    donated = _checked_names(donate_argnames, "donate_argnames", signature)
    if both := sorted(static & donated):
        raise LeafwiseValueError(
            f"{both[0]!r} cannot be both static and donated.\nOnly arrays have buffers to donate."
        )
    return functools.lru_cache(maxsize=256)(functools.partial(make, signature, static, donated))


def walk_arguments(traced: Sequence[Any], label: CallLabel) -> list[Node]:
    """The root node of each traced argument, with paths that begin with its name."""
    return [walk(value, path=path) for value, path in zip(traced, label.traced_paths, strict=True)]


def leaves_of(roots: Iterable[Node]) -> list[Node]:
    """The leaves of all arguments, in order."""
    return [leaf for root in roots for leaf in root.leaves()]


def _bind(
    signature: inspect.Signature, count: int, keywords: tuple[str, ...]
) -> dict[str, tuple[int, set[str]]]:
    """For each argument's path: its position in the call, and the names that can select it."""
    positions = {keyword: i for i, keyword in enumerate(keywords, count)}
    try:
        bound = signature.bind_partial(*range(count), **positions)
    except TypeError:  # the function says so itself, unless a decorator changed what it takes
        bound = _ANY_CALL.bind(*range(count), **positions)
    found = {}
    for name, at in bound.arguments.items():
        if isinstance(at, int):
            found[name] = at, {name}
        elif isinstance(at, tuple):
            found |= {f"{name}[{i}]": (position, {name}) for i, position in enumerate(at)}
        else:
            for key in sorted(at):
                path = join(name if key in bound.arguments else "", key_step(key))
                found[path] = at[key], {name, key}
    return found


def _checked_names(
    given: Sequence[Any], option: str, signature: inspect.Signature
) -> frozenset[str]:
    parameters = signature.parameters
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values())
    choices = f"The function's parameters are: {', '.join(parameters) or 'none'}."
    for name in given:
        if not isinstance(name, str):
            raise LeafwiseTypeError(f"{option} must hold names, but has {name!r}.\n{choices}")
        if name not in parameters and not takes_any:
            raise LeafwiseValueError(
                f"{option} has {name!r}, but the function has no parameter of that name.\n{choices}"
            )
    return frozenset(given)


def for_jax(leaf: Any) -> Any:
    """A NumPy leaf as JAX takes it, and any other leaf as it is."""
    return plain_numpy(leaf) if isinstance(leaf, NUMPY_TYPES) else leaf
