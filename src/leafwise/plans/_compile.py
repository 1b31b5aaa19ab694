"""`compile_tree`: a compiled function that keeps one plan per signature, and says why."""

import functools
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, ParamSpec, Self, TypeVar, overload

import jax
from jax.tree_util import default_registry

from leafwise.errors import LeafwiseValueError, _warn
from leafwise.plans._arguments import CallLabel, Form, forms_of, walk_arguments
from leafwise.plans._checks import check_inputs
from leafwise.plans._plan import Plan, Program, SettingsChanged, function_name
from leafwise.plans._signature import (
    SHARDING_OF,
    TYPE_OF,
    FlatCall,
    Key,
    Signature,
    call_skeleton,
    differences,
    flatten_call,
)
from leafwise.plans._staging import Staged
from leafwise.plans._static_leaves import StaticLeafForm, StaticLeaves, checked_rule
from leafwise.tree import Difference, Node, current_settings

P = ParamSpec("P")
R = TypeVar("R")
Names = str | Iterable[str]
OnRecompile = Literal["allow", "warn", "raise"]

_REASONS_SHOWN = 5
_PRNG_IMPL = jax.default_prng_impl
_flatten = default_registry.flatten
_clock = itertools.count(1)


class CompiledFunction(Generic[P, R]):
    """What `compile_tree` returns: call it as you would the function."""

    def __init__(
        self,
        fn: Callable[P, R],
        static_argnames: tuple[str, ...],
        donate_argnames: tuple[str, ...],
        max_plans: int,
        on_recompile: OnRecompile,
        static_leaves: StaticLeaves = None,
        /,
    ) -> None:
        if type(max_plans) is not int or max_plans < 1:
            raise LeafwiseValueError(
                f"max_plans must be an integer from 1 up, but got {max_plans!r}."
            )
        if on_recompile not in ("allow", "warn", "raise"):
            raise LeafwiseValueError(
                f"on_recompile must be 'allow', 'warn' or 'raise', but got {on_recompile!r}."
            )
        self._static_leaves = rule = checked_rule(static_leaves)
        make = Form if rule is None else functools.partial(StaticLeafForm, rule)
        self._form = forms_of(fn, static_argnames, donate_argnames, make)
        self._fn, self._names = fn, (static_argnames, donate_argnames)
        self._max_plans, self._on_recompile = max_plans, on_recompile
        # The tuple is replaced, under the lock, and never changed: warm calls take no lock.
        self._programs: tuple[Program, ...] = ()
        self._lock = threading.RLock()
        self._recent: Program | None = None
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        form = self._form(len(args), *kwargs)
        traced, label = (args, form.label) if form.is_plain else form.split(args, kwargs)
        program = self._recent
        # The short way, for JAX arrays that have a plan. Whatever else arrives lacks one of the two
        # attributes or matches nothing, and the general way then finds out what it is.
        if program is not None:
            try:
                leaves, structure = _flatten(traced)
                key = [*map(TYPE_OF, leaves)], label, structure, [*map(SHARDING_OF, leaves)]
                if key != program.key or program.needs_search:
                    program = self._choose(
                        next(p for p in self._programs if p.key == key and p.keys.match(structure))
                    )
            except Exception:
                program = None
        if program is not None and program.prng_impl == _PRNG_IMPL.value:
            try:
                needs_checks = program.donated or program.unused
                result: R = program.run(leaves) if needs_checks else program.jitted(*leaves)
            except SettingsChanged:
                pass
            except Exception:
                _checked_roots(traced, label)
                raise
            else:
                program.key = key
                program.plan._calls += 1
                return result if form.is_plain else form.finish(result)
        result = form.finish(self._call_any(form, traced, label))
        return result

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The plans now held, oldest first."""
        return tuple(program.plan for program in self._programs)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> list[Difference]:
        """How a call with these arguments differs from the nearest plan; empty if it has one.

        Nothing is run or compiled. Arguments that a call would refuse are refused.
        """
        traced, label = self._form(len(args), *kwargs).split(args, kwargs)
        roots = _checked_roots(traced, label)
        inputs = flatten_call(traced, label)
        if self._find(inputs):
            return []
        found = self._nearest(
            Signature(inputs.key, current_settings(), call_skeleton(roots, label))
        )
        return found or [Difference("", "structure", "no plan", "first call")]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Trace and lower a call without running it, as `jax.jit`'s `lower` does. No plan is made.

        A `jax.ShapeDtypeStruct` can stand for any array. What `.compile()` returns is called
        without the static arguments, and has None for static leaves in its arguments and result.
        """
        return Staged(self._fn, self._form, args, kwargs).lower()

    def evict(self, plan: Plan) -> None:
        """Drop one of `plans` and free its executable."""
        with self._lock:
            if not any(plan is held for held in self.plans):
                raise LeafwiseValueError(
                    f"{function_name(self._fn)} does not hold {plan!r}.\n"
                    "Pass one of its current plans."
                )
            self._drop([program for program in self._programs if program.plan is plan])

    def clear(self) -> None:
        """Drop every plan, so that the next call captures the function afresh."""
        with self._lock:
            self._drop(self._programs)

    @overload
    def __get__(self, obj: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, obj: object, owner: type | None = None) -> "CompiledFunction[..., R]": ...
    def __get__(self, obj: Any, owner: type | None = None) -> Any:
        return self if obj is None else CompiledMethod(self, obj)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:  # used as a decorator, so the function's own name leads here
            return name
        options = self._max_plans, self._on_recompile, self._static_leaves
        return type(self), (self._fn, *self._names, *options)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # like a function, which keeps its identity as a static value

    def __repr__(self) -> str:
        return f"<compiled {function_name(self._fn)} at {id(self):#x}>"

    def _call_any(self, form: Form, traced: tuple[Any, ...], label: CallLabel) -> Any:
        if not self._programs:
            walk_arguments(traced, label)  # JAX's flatten does not survive a cycle
        try:
            inputs = flatten_call(traced, label)
            program, result = self._call_warm(inputs)
        except Exception:
            _checked_roots(traced, label)
            raise
        if program is None:
            program, result = self._call_cold(form, _checked_roots(traced, label), inputs)
        if inputs.key[3] is not None:
            program.key = inputs.key
        program.plan._calls += 1
        self._choose(program, as_recent=inputs.on_device)
        return result

    def _call_warm(self, inputs: FlatCall) -> tuple[Program | None, Any]:
        """The plan that suits a call and its result, or no plan if it has yet to be captured."""
        fitting = [program for program in self._programs if program.suits(inputs.key)]
        # Reading every setting takes as long as a call, and a lone plan notices a change by itself.
        is_alone = len(fitting) == 1 and fitting[0].prng_impl == _PRNG_IMPL.value
        program = fitting[0] if is_alone else self._find(inputs)
        if program is None or _gains_devices(program, inputs.key):
            return None, None
        try:
            return program, program.run(inputs.leaves)
        except SettingsChanged:
            return None, None

    def _call_cold(self, form: Form, roots: list[Node], inputs: FlatCall) -> tuple[Program, Any]:
        leaves, key, _ = inputs
        with self._lock:
            program = self._find(inputs)  # another thread may have made it meanwhile
            if program is None:
                signature = Signature(key, current_settings(), call_skeleton(roots, key[1]))
                program = Program(self._fn, form, signature, self._allow(signature))
                result = program.capture(leaves, key)
                by_age = sorted(self._programs, key=lambda held: held.last_use, reverse=True)
                self._drop(by_age[self._max_plans - 1 :])
                self._programs += (self._choose(program, as_recent=False),)
                return program, result
            if _gains_devices(program, key):
                return program, program.capture(leaves, key)
        return program, program.run(leaves)

    def _allow(self, signature: Signature) -> str:
        """The reason for a new plan, once `on_recompile` has had its say."""
        found = self._nearest(signature)
        if not found:
            return "first call"
        reason = "; ".join(map(str, found[:_REASONS_SHOWN]))
        if len(found) > _REASONS_SHOWN:
            reason += f"; and {len(found) - _REASONS_SHOWN} more"
        message = (
            f"{function_name(self._fn)} needs a new plan: {reason}.\n"
            "Keep that the same from call to call, or pass on_recompile='allow'."
        )
        if self._on_recompile == "raise":
            raise LeafwiseValueError(message)
        if self._on_recompile == "warn":
            _warn(message, depth=4)
        return reason

    def _find(self, inputs: FlatCall) -> Program | None:
        settings = current_settings()
        found = (p for p in self._programs if p.suits(inputs.key) and p.settings == settings)
        return next(found, None)

    def _nearest(self, signature: Signature) -> list[Difference]:
        """The differences from the most alike plan; the one used last wins a tie."""
        best: list[Difference] = []
        least = math.inf
        for program in sorted(self._programs, key=lambda held: held.last_use, reverse=True):
            found, distance = differences(program.signature, signature)
            if distance < least:
                best, least = found, distance
            if least == 1:
                break
        return best

    def _choose(self, program: Program, *, as_recent: bool = True) -> Program:
        program.last_use = next(_clock)
        self._recent = program if as_recent else None
        return program

    def _drop(self, programs: Iterable[Program]) -> None:
        dropped = set(programs)
        for program in dropped:
            program.needs_search = True
        self._programs = tuple(program for program in self._programs if program not in dropped)
        self._recent = None


class CompiledMethod(functools.partial[Any]):
    """A compiled function bound to an object. All instances of the class share its plans."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name in ("plans", "evict", "clear", "__name__", "__qualname__"):
            return getattr(self.func, name)
        raise AttributeError(f"A compiled method has no attribute {name!r}.")

    # Equal like bound methods, so that passing one as a static value does not compile each time.
    def __eq__(self, other: object) -> bool:
        is_method = isinstance(other, CompiledMethod)
        return is_method and self._identity() == other._identity()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int, int]:
        return id(self.func), id(self.args[0])


def stage(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Staged:
    """Trace a call of a compiled function, or of a plain one as if it were compiled."""
    if isinstance(fn, CompiledMethod):
        args, fn = (*fn.args, *args), fn.func
    if isinstance(fn, CompiledFunction):
        return Staged(fn._fn, fn._form, args, kwargs)
    return Staged(fn, forms_of(fn), args, kwargs)


def _gains_devices(program: Program, key: Key) -> bool:
    """Whether this is the first call outside tracing of a plan that was made under it."""
    return program.key[3] is None and key[3] is not None


def _checked_roots(traced: tuple[Any, ...], label: CallLabel) -> list[Node]:
    """The arguments' nodes. Refuses, with the path, whatever a call cannot take."""
    try:
        roots = walk_arguments(traced, label)
        check_inputs(roots)
    except Exception as refusal:
        raise refusal from None
    return roots


@overload
def compile_tree(
    fn: Callable[P, R],
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    max_plans: int = 128,
    on_recompile: OnRecompile = "allow",
    static_leaves: StaticLeaves = None,
) -> CompiledFunction[P, R]: ...
@overload
def compile_tree(
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    max_plans: int = 128,
    on_recompile: OnRecompile = "allow",
    static_leaves: StaticLeaves = None,
) -> Callable[[Callable[P, R]], CompiledFunction[P, R]]: ...
def compile_tree(
    fn: Any = None,
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    max_plans: int = 128,
    on_recompile: OnRecompile = "allow",
    static_leaves: StaticLeaves = None,
) -> Any:
    """Compile a function from trees of arrays to trees of arrays, like `jax.jit`.

    The function is traced and compiled, or *captured*, whenever a call is new in the structure or
    static values of its arguments, or in a leaf's shape, dtype, weak type, device or sharding. Each
    capture is recorded as a `Plan`, which says why it was needed. A leaf that is not a JAX or NumPy
    array is refused before the body runs. It works as a decorator, with or without options, on
    methods, and under `grad`, `vmap` and `jit`.

    Args:
        fn: The function. What it closes over, such as the object of a bound method, is read once
            per plan, at capture.
        static_argnames: Arguments that are hashable configuration. A lone string is one name.
        donate_argnames: Arguments whose buffers the result may reuse. Do not use them afterwards.
        max_plans: How many plans to hold. One more frees the least recently used.
        on_recompile: What to do when a call needs a new plan although another is held.
        static_leaves: Which leaves that are not arrays to take as static values, where they would
            be refused: a predicate such as `callable`, or selectors that begin with an argument's
            name. The result may hold them too.
    """
    static, donated = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
        for names in (static_argnames, donate_argnames)
    )

    rule = checked_rule(static_leaves)

    def compile_(fn: Any) -> CompiledFunction[..., Any]:
        return CompiledFunction(fn, static, donated, max_plans, on_recompile, rule)

    return compile_ if fn is None else compile_(fn)
