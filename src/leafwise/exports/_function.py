"""The function that `load_export` returns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.custom_batching
import numpy as np

from leafwise.checkpoint import damaged, named
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.exports._format import Export
from leafwise.exports._symbols import unequal_lengths
from leafwise.tree import printable, quoted

_PROBLEMS_SHOWN = 10
"""One wrong size may be wrong at thousands of paths, and the first few tell the story."""


def _deserialized(export: Export, file: Path) -> jax.export.Exported:
    export.origin.check(file)
    try:
        program = jax.export.deserialize(bytearray(export.program))
        program.mlir_module()  # parsed now, so that a refusal does not wait for the first call
    except Exception as error:  # JAX, flatbuffers and MLIR each raise their own kinds
        raise LeafwiseValueError(
            f"JAX {jax.__version__} cannot read the program in {named(file)}: {error}\n"
            f"{export.origin.fix}"
        ) from error
    return program


def _transformable(program: jax.export.Exported, name: str) -> Callable[..., Any]:
    """JAX can neither batch nor differentiate a program that it has only as StableHLO."""

    def refuse(*_: Any) -> NoReturn:
        raise LeafwiseTypeError(
            f"{name} was exported without derivatives.\nExport jax.value_and_grad of it."
        )

    run: Any = jax.custom_jvp(jax.custom_batching.sequential_vmap(program.call))
    run.defjvp(refuse)
    return jax.jit(run)


class ExportedFunction:
    """Checks a call's arguments by path, runs the program, and builds the result."""

    def __init__(self, export: Export, file: Path) -> None:
        program, self._export = _deserialized(export, file), export
        self.__name__, self._file = printable(export.name), file
        self._result, self._schemas = export.result, [a.schema for a in export.arguments]
        self._positional = [a.schema.name for a in export.arguments if a.keyword is None]
        self._keywords = {a.keyword or a.schema.name: a.schema.name for a in export.arguments}
        self._inputs = {path: kind for s in self._schemas for path, kind in s.slots.items()}
        shapes = (shape for schema in self._schemas for shape in schema.slot_shapes)
        self._shapes = list(zip(self._inputs, shapes, strict=True))
        self._is_symbolic = any(schema.shapes for schema in self._schemas)
        self._required = [schema.name for schema in self._schemas if schema.slots]
        paths, types = [*self._inputs, *self._result.slots], (*program.in_avals, *program.out_avals)
        if (len(self._inputs), len(paths)) != (len(program.in_avals), len(types)):
            raise damaged(file, "its program and its signature disagree")
        dtypes = zip(paths, (kind.dtype for kind in types), strict=True)
        self._dtypes = {dtype: path for path, dtype in dtypes if isinstance(dtype, np.dtype)}
        self._run = _transformable(program, self.__name__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._check_width()
        given = self._bind(args, kwargs)
        arrays: list[Any] = []
        problems: list[str] = []
        for schema in self._schemas:
            if schema.name in given:
                found, more = schema.read(given[schema.name])
                arrays += found
                problems += more
        if self._is_symbolic and not problems:
            problems += unequal_lengths(self._shapes, arrays)
        if problems:
            raise self._misfit(problems)
        try:
            return self._result.fill(self._run(*arrays))
        except ValueError as error:  # JAX itself checks lengths such as 2*n, and constraints
            if not self._is_symbolic or isinstance(error, LeafwiseError):
                raise
            shapes = zip(self._inputs.items(), arrays, strict=True)
            problems = [f"{quoted(p)} has shape {x.shape}, for {kind}" for (p, kind), x in shapes]
            raise self._misfit([str(error).partition("\n")[0], *problems]) from error

    def _misfit(self, problems: list[str]) -> LeafwiseValueError:
        if (hidden := len(problems) - _PROBLEMS_SHOWN) > 0:
            problems[_PROBLEMS_SHOWN:] = [f"and {hidden:,} more"]
        listed = "".join(f"\n  {printable(problem)}" for problem in problems)
        return LeafwiseValueError(
            f"The arguments do not fit {self.__name__} in {named(self._file)}:{listed}\n"
            "Change them to match, or export the function again for these."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._export, self._file)

    def __repr__(self) -> str:
        lines = [f"<exported {self._call_form()}>"]
        lines += [f"  {path}: {kind}" for path, kind in self._inputs.items()]
        lines += [f"  -> {path}: {kind}" for path, kind in self._result.slots.items()]
        return "\n".join(map(printable, lines))

    def _call_form(self) -> str:
        named = [f"{k}=..." for k, name in self._keywords.items() if name not in self._positional]
        return f"{self.__name__}({', '.join([*self._positional, *named])})"

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._positional, args, strict=False))
        if len(args) > len(given):
            raise self._wrong_call(f"got {len(args)} positional arguments")
        for keyword, value in kwargs.items():
            if keyword not in self._keywords:
                raise self._wrong_call(f"has no argument {keyword!r}")
            if self._keywords[keyword] in given:
                raise self._wrong_call(f"got {keyword!r} twice")
            given[self._keywords[keyword]] = value
        if missing := [quoted(name) for name in self._required if name not in given]:
            raise self._wrong_call(f"needs {' and '.join(missing)}")
        return given

    def _wrong_call(self, found: str) -> LeafwiseTypeError:
        return LeafwiseTypeError(
            f"{self.__name__} {found}.\nCall it as {printable(self._call_form())}."
        )

    def _check_width(self) -> None:
        for dtype, path in self._dtypes.items():
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise LeafwiseValueError(
                    f"{quoted(path)} was exported as {dtype}, which JAX would narrow with x64 off."
                    '\nEnable x64 with jax.config.update("jax_enable_x64", True).'
                )
