"""One captured program, and the record of it that users see."""

import inspect
import re
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, cast

import jax

from leafwise.plans._advice import how_to_make_static
from leafwise.plans._arguments import CallLabel, Form, leaves_of
from leafwise.plans._checks import check_donation, check_outputs
from leafwise.plans._closure import read_closure, tracing
from leafwise.plans._devices import Portable
from leafwise.plans._signature import DictKeys, Key, Signature, keys_match
from leafwise.programs import used_inputs
from leafwise.tree import Node, check_not_released, current_settings, quoted, walk

_FLAT_CALL = inspect.signature(lambda *_leafwise_leaves: None)
_FLAT_NAME = re.compile(r"_leafwise_leaves\[(\d+)\]")


class Plan:
    """The record of one program that `compile_tree` captured. It keeps no program alive."""

    __slots__ = ("_calls", "_inputs", "_outputs", "_reason", "_seconds")

    def __init__(self, reason: str, /) -> None:
        self._reason, self._calls, self._seconds = reason, 0, 0.0
        self._inputs: dict[str, jax.ShapeDtypeStruct] = {}
        self._outputs: dict[str, jax.ShapeDtypeStruct] = {}

    @property
    def inputs(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """Each input leaf's shape, dtype and sharding, by a path that begins with its argument."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """Each output leaf's shape and dtype, by its path in the result."""
        return MappingProxyType(self._outputs)

    @property
    def calls(self) -> int:
        """How many calls have used it, the first included."""
        return self._calls

    @property
    def compile_seconds(self) -> float:
        """How long its first call took to trace, compile and launch."""
        return self._seconds

    @property
    def reason(self) -> str:
        """Why it was made: `"first call"`, or how the call differed from the nearest plan."""
        return self._reason

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # like the function that holds it, which knows it by identity

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        state = {name: getattr(self, name) for name in self.__slots__}
        return None, state | {"_inputs": Portable(self._inputs)}

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Plan(reason={self.reason!r}, calls={self.calls})"


class SettingsChanged(Exception):
    """A program was called under other JAX settings than it was captured with."""


class Program:
    """A function of flat leaves with a `jit` of its own, so that dropping it frees the executable.

    Attributes:
        key: That of the latest call, whose objects the next call is likeliest to hold.
        needs_search: Whether an equal key is not enough to choose it: it has been dropped, or its
            dict keys must be compared too.
        unused: The leaves that JAX never looks at, and so would not notice are released.
        last_use: When it was last chosen.
        prng_impl: The one setting that a warm call reads, since JAX does not trace again for it.
        closure: What the function closed over when it was captured.
    """

    def __init__(
        self, fn: Callable[..., Any], form: Form, signature: Signature, reason: str
    ) -> None:
        self.key, self.settings, self.skeleton = signature
        self.plan, self.last_use = Plan(reason), 0
        self.keys = DictKeys(self.key[2])
        self.needs_search = bool(self.keys.places)
        self.prng_impl = jax.default_prng_impl.value
        self.closure: dict[str, Any] = {}
        roots = list(self.skeleton.children.values())
        self.paths = [leaf.path for leaf in leaves_of(roots)]
        self.donated = [leaf.value for leaf in leaves_of(roots[i] for i in form.donated)]
        body = _flat_body(fn, form, signature, self.plan._outputs)
        # Not keep_unused: with it, JAX 0.12 holds the executable after the function is dropped.
        self.jitted = jax.jit(body, donate_argnums=self.donated)
        self.unused: list[int] = []
        self._fn = fn

    @property
    def signature(self) -> Signature:
        return Signature(self.key, self.settings, self.skeleton)

    def suits(self, key: Key) -> bool:
        """Whether it serves calls with this key, under its own settings."""
        return keys_match(self.key, key) and self.keys.match(key[2])

    def run(self, leaves: Sequence[Any]) -> Any:
        """Call the program."""
        for i in self.unused:
            check_not_released(leaves[i], self.paths[i])
        if self.donated:
            check_donation(leaves, self.donated, self.paths)
        return self.jitted(*leaves)

    def capture(self, leaves: Sequence[Any], key: Key) -> Any:
        """Make the first call, or the first outside any tracing, and fill in the record."""
        start = time.perf_counter()
        try:
            if not jax.config.values["jax_disable_jit"]:
                self.unused = unused_leaves(self.jitted, leaves)
            result = self.run(leaves)
        except Exception as error:
            name_leaves(error, self.paths, list(self.skeleton.children.values()))
            raise
        self.plan._seconds += time.perf_counter() - start
        self.key = types, label, _, shardings = key
        places = shardings or [None] * len(types)
        self.plan._inputs.update(zip(self.paths, map(_spec, types, places), strict=True))
        statics = dict(zip(label.static_paths, label.statics, strict=True))
        self.closure = self.closure or read_closure(self._fn, statics)
        return result


def _flat_body(
    fn: Callable[..., Any], form: Form, signature: Signature, outputs: dict[str, Any]
) -> Callable[..., Any]:
    (_, label, structure, _), settings, _ = signature

    def body(*leaves: Any) -> Any:
        # JAX traces again when a setting changes, which saves warm calls from reading them all.
        if current_settings() != settings:
            raise SettingsChanged
        result = trace_call(fn, form, label, structure.unflatten(leaves))
        for leaf in result.leaves():
            path = leaf.path.removeprefix("result").removeprefix(".")
            outputs[path] = _spec(jax.typeof(leaf.value), None)
        return result.value

    return flat_function(body, fn)


def trace_call(fn: Callable[..., Any], form: Form, label: CallLabel, traced: Sequence[Any]) -> Node:
    """Call the function on tracers, and return the root of its checked result."""
    with tracing(fn, dict(zip(label.static_paths, label.statics, strict=True))):
        root = walk(form.call(fn, traced, label.statics), path="result")
    check_outputs(root)
    return root


def flat_function(body: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make JAX's messages about `body`, a function of flat leaves, point at `fn`."""
    body.__name__ = body.__qualname__ = function_name(fn)
    body.__wrapped__, body.__signature__ = fn, _FLAT_CALL
    return cast(Callable[..., Any], body)


def unused_leaves(jitted: Any, leaves: Sequence[Any]) -> list[int]:
    """The positions of the leaves that nothing depends on. A later call reuses the trace."""
    used = used_inputs(jitted.trace(*leaves).jaxpr)
    return [i for i, is_used in enumerate(used) if not is_used]


def name_leaves(error: Exception, paths: Sequence[str], roots: Sequence[Node]) -> None:
    """Put paths in place of positions in JAX's message about a `flat_function`.

    If Python needed the value of a leaf, add how to make that leaf static.
    """
    named: dict[str, None] = {}

    def path(found: re.Match[str]) -> str:
        if int(found[1]) >= len(paths):
            return found[0]
        named[paths[int(found[1])]] = None
        return paths[int(found[1])]

    if error.args and isinstance(error.args[0], str):
        error.args = _FLAT_NAME.sub(path, error.args[0]), *error.args[1:]
    for name in list(named)[:1]:
        error.add_note(
            f"If {quoted(name)} is configuration, such as a loop count, a shape or a flag, keep it "
            f"a Python value and {how_to_make_static(name, roots)}."
        )


def function_name(fn: Any) -> str:
    """What messages call a function."""
    return str(getattr(fn, "__name__", type(fn).__name__))


def _spec(kind: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)
