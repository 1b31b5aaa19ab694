"""`audit`: find where a function would go wrong, without a word, once it is compiled."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.errors import LeafwiseError
from leafwise.plans._agreement import (
    RoundingAllowance,
    disagreement,
    loose_allowance,
    same_contents,
)
from leafwise.plans._arguments import CallLabel, Form, for_jax, forms_of, leaves_of, walk_arguments
from leafwise.plans._bound import bound_values
from leafwise.plans._caches import classes_in, lazy_caches, uncompiled
from leafwise.plans._checks import check_inputs, check_outputs
from leafwise.plans._closure import changed_paths, read_closure, tracing
from leafwise.plans._compile import CompiledFunction, CompiledMethod
from leafwise.plans._copies import (
    MISSING,
    Copies,
    Hidden,
    has_state,
    hidden_attributes,
    private_copy,
    private_state,
)
from leafwise.plans._plan import Program, flat_function, name_leaves, unused_leaves
from leafwise.plans._signature import flatten_call
from leafwise.programs import program_key
from leafwise.tree import (
    Difference,
    Node,
    compare,
    compare_leaves,
    is_array,
    is_released,
    printable,
    walk,
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that `audit` found.

    Attributes:
        path: The leaf, attribute or closed-over variable; empty if none is to blame.
        kind: `"stale_cache"`, `"undeclared_cache"`, `"ignored_state"`, `"mutation"`,
            `"unused_leaf"`, `"closure"`, `"impure"` or `"compile"`.
        message: What was seen, and the fix.
    """

    path: str
    kind: str
    message: str

    def __str__(self) -> str:
        return printable(f"{self.path or '(function)'}: {self.kind}: {self.message}")


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Finding]:
    """Run `fn` eagerly, on rebuilt arguments and compiled, and report what compiling would break.

    It finds stale and undeclared caches, meaningful state in ignored attributes, mutated arguments,
    floating leaves that the result does not depend on, results that vary from run to run or under
    compilation, and, for a `compile_tree` function, a closure that has changed since capture.
    The list is empty when all is well. The object of a bound method, a callable object and the
    arguments of a partial are examined as arguments are.

    `fn` runs several times, always on copies: the arguments and the plans stay as they were, but
    any other side effect is repeated. For a plain function, Python floats count as traced, and
    ints, strings and functions as static.
    """
    if isinstance(fn, CompiledMethod):
        args, fn = (*fn.args, *args), fn.func
    return list(_Audit(fn, args, kwargs).findings())


class _Run(NamedTuple):
    """An eager call: the arguments as it left them, and its result or its error."""

    copies: Copies
    statics: dict[str, Any]
    result: Any
    error: Exception | None

    def differs_from(self, other: "_Run") -> str:
        """How the outcome differs, or nothing."""
        if self.error is not None or other.error is not None:
            same = type(self.error) is type(other.error)
            return "" if same else _first_line(self.error or other.error)
        return disagreement(self.result, other.result, RoundingAllowance())


class _Audit:
    """The checks on one call."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._compiled = fn if isinstance(fn, CompiledFunction) else None
        self._fn = fn._fn if self._compiled else fn
        self._form: Form = (fn._form if self._compiled else forms_of(fn))(len(args), *kwargs)
        traced, label = self._form.split(args, kwargs)
        self._label: CallLabel = label
        self._statics = dict(zip(self._label.static_paths, self._label.statics, strict=True))
        self._plan_roots = walk_arguments(traced, label)
        check_inputs(self._plan_roots, arrays_only=self._compiled is not None)
        # Taking static leaves out rebuilds the arguments, which drops the very state to be audited.
        given = walk_arguments(*self._form.split_whole(args, kwargs))
        # What the callable holds comes after the arguments, so that positions in the call stay.
        self._bound = bound_values(self._fn)
        overridden = (*label.traced_paths, *label.static_paths)
        held = [_root(v, path) for path, v in self._bound.values.items() if path not in overridden]
        self._count, self._roots = len(given), [*given, *held]
        self._leaves = leaves_of(self._roots)
        self._hidden = hidden_attributes(self._roots)
        # A plan closes over these, with all their attributes. So does any trace of a partial's
        # plain data, but an object is audited for the day that it becomes an argument.
        self._closed_over = [root for root in held if self._compiled or not _has_objects(root)]
        self._kept = hidden_attributes(self._closed_over)

    def findings(self) -> Iterator[Finding]:
        closure = read_closure(self._fn, self._statics)
        eager = self._run(keep=self._hidden)
        if eager.error is not None:
            raise eager.error
        mutations = list(self._mutations(eager))
        yield from mutations
        rebuilt = self._run()
        if varies := rebuilt.differs_from(self._run()):
            yield Finding(
                "",
                "impure",
                f"Two runs on equal arguments differ ({varies}), and a compiled function would "
                "repeat the first. Pass random keys and changing state as arguments.",
            )
        elif not mutations or eager.differs_from(rebuilt):
            kept = {hidden.path for hidden in self._kept}
            found = self._hidden_state(eager, rebuilt)
            yield from (f for f in found if f.kind == "stale_cache" or f.path not in kept)
        expected = self._run(keep=self._kept) if self._kept else rebuilt
        if expected.error is None:
            yield from self._compile(expected, closure, is_pure=not varies)

    def _call(self, values: Sequence[Any], statics: Mapping[str, Any]) -> Any:
        fn = self._rebound(values)
        return self._form.call_whole(fn, values[: self._count], statics.values())

    def _rebound(self, values: Sequence[Any]) -> Callable[..., Any]:
        held = {root.path: value for root, value in zip(self._roots, values, strict=True)}
        return self._bound.rebind(self._bound.values | held)

    def _run(self, keep: Collection[Hidden] = (), after: _Run | None = None) -> _Run:
        copies = after.copies if after else Copies(self._roots, keep)
        statics = after.statics if after else self._private_statics()
        try:
            result = self._call(copies.values, statics)
        except Exception as error:
            return _Run(copies, statics, None, error)
        return _Run(copies, statics, result, None)

    def _private_statics(self) -> dict[str, Any]:
        """The static arguments. Static leaves are copied with the trees that hold them."""
        return {path: private_state(self._statics[path]) for path in self._form.label.static_paths}

    def _traced_leaves(self, constant: Iterable[Node]) -> list[Node]:
        """Those that a compiled call traces, apart from the leaves of these roots."""
        held = set(leaves_of(constant))
        leaves = (x for x in self._leaves if x not in held and x.path not in self._statics)
        return [leaf for leaf in leaves if _is_traced(leaf.value)]

    def _mutations(self, eager: _Run) -> Iterator[Finding]:
        objects: dict[str, tuple[Any, Any]] = {}

        def leaves(before: Node, after: Node) -> Iterable[Difference]:
            if has_state(before.value) and not is_array(before.value):
                objects[before.path] = before.value, after.value
                return ()
            return () if is_released(after.value) else compare_leaves(before, after)  # donated

        changed = {
            difference.path: difference.kind == "structure"
            for root, value in zip(self._roots, eager.copies.values, strict=True)
            for difference in compare(root, _root(value, root.path), leaves)
        }
        objects |= {path: (self._statics[path], value) for path, value in eager.statics.items()}
        before, after = (
            read_closure(fn, {path: pair[side] for path, pair in objects.items()})
            for side, fn in enumerate([self._fn, self._rebound(eager.copies.values)])
        )
        # The function only says which attributes matter. What it holds of a tree is compared above.
        inside = tuple(path + step for path in objects for step in ".[")
        written = [p for p in changed_paths(before, after) if p in objects or p.startswith(inside)]
        for path, is_new in (changed | dict.fromkeys(written, False)).items():
            yield Finding(
                path,
                "mutation",
                "The function changes it in place. Compiled, it changes a copy and the update is "
                "lost. Return the new value instead."
                + " If it is a cache, it becomes a leaf once filled: replace it with @derived."
                * is_new,
            )

    def _hidden_state(self, eager: _Run, rebuilt: _Run) -> Iterator[Finding]:
        """Blame the ignored attributes that make the object behave unlike its rebuilt copy."""
        if seen := eager.differs_from(rebuilt):
            for hidden in self._to_blame(list(self._hidden), rebuilt):
                recomputed = rebuilt.copies.read(hidden)
                is_cache = (
                    recomputed is not MISSING
                    and not same_contents(recomputed, Copies(self._roots).read(hidden))
                    and not self._keeps_changing(hidden, rebuilt)
                )
                yield _stale(hidden, seen) if is_cache else _state(hidden, seen)
            return
        # State that still has its default shows only once a call has changed it.
        first = self._run()
        expected = first._replace(result=Copies([walk(first.result)]).values[0])
        roots = [_root(v, r.path) for r, v in zip(self._roots, first.copies.values, strict=True)]
        before = {h.path: private_copy(value) for h, value in hidden_attributes(roots).items()}
        if before and (seen := expected.differs_from(self._run(after=first))):
            for hidden, value in hidden_attributes(roots).items():
                if not same_contents(value, before.get(hidden.path, MISSING)):
                    yield _state(hidden, seen)

    def _keeps_changing(self, hidden: Hidden, rebuilt: _Run) -> bool:
        """Whether a second call changes the attribute again, as it would not a cache."""
        twice = self._run(after=self._run())
        return not same_contents(rebuilt.copies.read(hidden), twice.copies.read(hidden))

    def _to_blame(self, suspects: list[Hidden], rebuilt: _Run) -> list[Hidden]:
        """Those that change the outcome when they alone are kept, found by bisection."""
        if not self._run(keep=suspects).differs_from(rebuilt):
            return []
        if len(suspects) <= 1:
            return suspects
        half = len(suspects) // 2
        left, right = (self._to_blame(part, rebuilt) for part in (suspects[:half], suspects[half:]))
        if left or right:
            return left + right
        # They matter only together, like a cached value and the flag that calls it valid.
        for suspect in list(suspects):
            rest = [other for other in suspects if other != suspect]
            if self._run(keep=rest).differs_from(rebuilt):
                suspects = rest
        return suspects

    def _compile(
        self, expected: _Run, closure: dict[str, Hashable], is_pure: bool
    ) -> Iterator[Finding]:
        traced = self._traced_leaves(self._closed_over)
        paths = [leaf.path for leaf in traced]
        inputs = [for_jax(leaf.value) for leaf in traced]

        def body(*leaves: Any) -> Any:
            given = dict(zip(traced, leaves, strict=True))
            result = self._trace(Copies(self._roots, self._kept, given).values)
            check_outputs(walk(result, path="result"))
            return result

        jitted = jax.jit(flat_function(body, self._fn))
        try:
            result = jitted(*inputs)
        except Exception as error:
            name_leaves(error, paths, self._roots)
            yield Finding("", "compile", f"It runs eagerly but does not compile: {_gist(error)}")
            return
        if is_pure and (seen := disagreement(expected.result, result, loose_allowance(inputs))):
            yield Finding(
                "",
                "compile",
                f"The eager and the compiled result differ ({seen}). Look for Python code that "
                "treats a tracer unlike an array, or for arithmetic that magnifies rounding.",
            )
        yield from self._undeclared_caches()
        for i in unused_leaves(jitted, inputs):
            kind = jax.typeof(inputs[i])
            if kind.size and jnp.issubdtype(kind.dtype, jnp.inexact):
                yield Finding(
                    paths[i],
                    "unused_leaf",
                    "The result does not depend on it, so its gradient is 0. If another attribute "
                    "was computed from it in __init__, make that one @derived.",
                )
        if self._compiled and is_pure:
            yield from self._closure(self._compiled, closure, result, body)

    def _trace(self, values: Sequence[Any], opened: bool = False) -> Any:
        """Call the function on tracers; if `opened`, without any `jit` that wraps it."""
        statics, fn = self._private_statics(), self._rebound(values)
        with tracing(self._fn, self._statics):
            function = uncompiled(fn) if opened else fn
            return self._form.call_whole(function, values[: self._count], statics.values())

    def _undeclared_caches(self) -> Iterator[Finding]:
        traced = self._traced_leaves(root for root in self._closed_over if not _has_objects(root))

        def build(*leaves: Any) -> dict[str, Any]:
            values = Copies(self._roots, self._kept, dict(zip(traced, leaves, strict=True))).values
            return {root.path: value for root, value in zip(self._roots, values, strict=True)}

        def call(arguments: Mapping[str, Any]) -> Any:
            return self._trace(list(arguments.values()), opened=True)

        inputs = [for_jax(leaf.value) for leaf in traced]
        for cache in lazy_caches(build, call, inputs, range(len(inputs))):
            yield Finding(
                cache.path,
                "undeclared_cache",
                "The function computes it from other leaves when it is missing. Now that it is "
                "there it is a leaf, which does not follow them in a fit or a gradient. "
                + cache.fix,
            )

    def _closure(
        self,
        compiled: CompiledFunction[..., Any],
        closure: dict[str, Hashable],
        fresh: Any,
        body: Callable[..., Any],
    ) -> Iterator[Finding]:
        inputs = flatten_call(tuple(Copies(self._plan_roots).values), self._label)
        program = compiled._find(inputs)
        is_outdated = program is not None and _is_outdated(program, body, inputs.leaves)
        seen = (
            disagreement(program.run(inputs.leaves), fresh, RoundingAllowance()) if program else ""
        )
        # What the function changes itself, such as a log of its calls, is not news.
        own = changed_paths(closure, read_closure(self._fn, self._statics))
        changed = {
            path: None
            for held in ([program] if program else compiled._programs)
            for path in changed_paths(held.closure, closure)
            if path not in own and (program or path.partition(".")[0] not in self._statics)
        }
        effect = f" The plan and a fresh capture differ ({seen})." if seen else ""
        for path in changed or ([""] if seen or is_outdated else []):
            yield Finding(
                path,
                "closure",
                f"{'It' if path else 'Something that the function reads'} has changed since "
                f"capture, and the plan still uses the old value.{effect} Pass it as a traced "
                "argument, or call clear() after changing it.",
            )


def _is_outdated(program: Program, body: Callable[..., Any], leaves: Sequence[Any]) -> bool:
    """Whether a fresh capture is another program, if only in its derivatives or on other data."""

    def fresh() -> Hashable:
        return program_key(jax.make_jaxpr(lambda *given: body(*given))(*leaves))

    key = fresh()
    # A function that makes a callback on each run is never the same program twice.
    return key != program_key(program.jitted.trace(*leaves).jaxpr) and key == fresh()


def _root(value: Any, path: str) -> Node:
    """The tree of a value. What a callable holds need not be a valid one, and is then a leaf."""
    try:
        return walk(value, path=path)
    except LeafwiseError:
        return walk(value, lambda _: True, path)


def _has_objects(root: Node) -> bool:
    return not root.is_leaf and any(classes_in(jax.tree.structure(root.value)))


def _is_traced(value: Any) -> bool:
    return is_array(value) or isinstance(value, float | complex)


def _stale(hidden: Hidden, seen: str) -> Finding:
    return Finding(
        hidden.path,
        "stale_cache",
        f"It holds an outdated value, so the eager and the compiled result differ ({seen}). "
        "Reset it whenever its sources change, or replace it with @derived.",
    )


def _state(hidden: Hidden, seen: str) -> Finding:
    return Finding(
        hidden.path,
        "ignored_state",
        f"The result depends on it ({seen}), but a rebuild drops it, so a compiled function never "
        "sees it. Make it traced or static.",
    )


def _first_line(error: Exception | None) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _gist(error: Exception) -> str:
    text = [*str(error).splitlines(), *getattr(error, "__notes__", ())]
    lines = [line for line in text if line and not line.startswith("See http")]
    return f"{type(error).__name__}: {' '.join(lines)}"
