"""A call that is traced and never run, for `lower` and `export`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from leafwise.plans._arguments import Form, for_jax, leaves_of, walk_arguments
from leafwise.plans._checks import check_inputs
from leafwise.plans._plan import flat_function, function_name, name_leaves, trace_call
from leafwise.plans._static_leaves import without_static_leaves
from leafwise.tree import Node


class Staged:
    """One traced call. Arrays may be given as `ShapeDtypeStruct`s.

    Attributes:
        name: The function's.
        arguments: By path, in the order of the call, with the defaults of static ones last.
        keywords: The keyword of each argument that was not passed by position, by path.
        inputs: The array leaves of each traced argument, in the order that `jitted` takes them.
        jitted: From those leaves to a tree whose leaves are the arrays of `result`.
        result: What the function returns, with a `ShapeDtypeStruct` for each array.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        forms: Callable[..., Form],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._form = form = forms(len(args), *kwargs)
        traced, label = form.split(args, kwargs)
        roots = walk_arguments(traced, label)
        check_inputs(roots, shapes=True)
        self.name = function_name(fn)
        values = (*args, *kwargs.values(), *form.defaults)
        self.arguments = dict(zip(form.paths, values, strict=True))
        keywords = (*kwargs, *form.paths[len(args) + len(kwargs) :])
        self.keywords = dict(zip(form.paths[len(args) :], keywords, strict=True))
        self.inputs: dict[str, list[Node]] = {root.path: root.leaves() for root in roots}
        self._traced = jax.tree.map(for_jax, traced)
        leaves, structure = jax.tree.flatten(self._traced)

        def body(*leaves: Any) -> Any:
            return trace_call(fn, form, label, jax.tree.unflatten(structure, leaves)).value

        self.jitted = jax.jit(flat_function(body, fn), inline=True)
        try:
            self.result = form.finish(self.jitted.eval_shape(*leaves))
        except Exception as error:
            name_leaves(error, [leaf.path for leaf in leaves_of(roots)], roots)
            raise

    def lower(self) -> jax.stages.Lowered:
        """The program over the traced arguments, each passed as it was in the call."""
        paths = list(self.inputs)
        given = dict(zip(paths, without_static_leaves(self._traced), strict=True))
        positional = [p for p in self.arguments if p in given and p not in self.keywords]
        by_keyword = {self.keywords[p]: p for p in paths if p in self.keywords}
        donated = {paths[i] for i in self._form.donated}

        def body(*args: Any, **kwargs: Any) -> Any:
            values = dict(zip(positional, args, strict=True))
            values |= {by_keyword[keyword]: value for keyword, value in kwargs.items()}
            return without_static_leaves(self.jitted(*jax.tree.leaves([values[p] for p in paths])))

        body.__name__ = body.__qualname__ = self.name
        jitted = jax.jit(
            body,
            donate_argnums=[i for i, path in enumerate(positional) if path in donated],
            donate_argnames=[keyword for keyword, path in by_keyword.items() if path in donated],
        )
        named = {keyword: given[path] for keyword, path in by_keyword.items()}
        return jitted.lower(*(given[path] for path in positional), **named)
