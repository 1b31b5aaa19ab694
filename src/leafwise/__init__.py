"""Compile, fit and save nested scientific models on JAX, with every value known by its path."""

import importlib as _importlib
import typing as _typing

from leafwise.checkpoint import CheckpointSeries, load, migration, read_metadata, save
from leafwise.errors import LeafwiseError, LeafwiseWarning
from leafwise.nodes import (
    PytreePolicy,
    derived,
    flatten_func,
    make_pytree_flatteners,
    model,
    static,
    unflatten_func_class,
)
from leafwise.params import (
    AbstractBijector,
    Bounds,
    Exp,
    Identity,
    Ordered,
    Parameterization,
    PositiveDefinite,
    Sigmoid,
    Simplex,
    Softplus,
    Tie,
)
from leafwise.plans import CompiledFunction, Finding, Plan, audit, compile_tree
from leafwise.tree import (
    Description,
    Difference,
    Packed,
    as_arrays,
    describe,
    diff,
    get,
    labels,
    owned,
    pack,
    paths,
    release,
    replace,
    stack,
    sum_leaves,
    unstack,
)

# Fitting is half of the package, so it loads on first use.
if _typing.TYPE_CHECKING:
    from leafwise import shapes
    from leafwise.curves import Bins, fit_curve
    from leafwise.exports import export, load_export
    from leafwise.fitting import (
        FitResult,
        LogNormal,
        Normal,
        Status,
        compare,
        curve_fit,
        fit,
        minimize,
        ragged,
        solve,
    )
else:
    _HOMES = {
        **dict.fromkeys(("FitResult", "Status", "fit", "minimize", "ragged", "solve"), "fitting"),
        **dict.fromkeys(("LogNormal", "Normal"), "fitting"),
        **dict.fromkeys(("export", "load_export"), "exports"),
        **dict.fromkeys(("compare", "curve_fit"), "fitting"),
        **dict.fromkeys(("Bins", "fit_curve"), "curves"),
        "shapes": "shapes",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'leafwise' has no attribute {name!r}")
        home = _importlib.import_module(f"leafwise.{_HOMES[name]}")
        return home if name == "shapes" else globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__version__ = "0.3.0"

__all__ = [
    "AbstractBijector",
    "Bins",
    "Bounds",
    "CheckpointSeries",
    "CompiledFunction",
    "Description",
    "Difference",
    "Exp",
    "Finding",
    "FitResult",
    "Identity",
    "LeafwiseError",
    "LeafwiseWarning",
    "LogNormal",
    "Normal",
    "Ordered",
    "Packed",
    "Parameterization",
    "Plan",
    "PositiveDefinite",
    "PytreePolicy",
    "Sigmoid",
    "Simplex",
    "Softplus",
    "Status",
    "Tie",
    "as_arrays",
    "audit",
    "compare",
    "compile_tree",
    "curve_fit",
    "derived",
    "describe",
    "diff",
    "export",
    "fit",
    "fit_curve",
    "flatten_func",
    "get",
    "labels",
    "load",
    "load_export",
    "make_pytree_flatteners",
    "migration",
    "minimize",
    "model",
    "owned",
    "pack",
    "paths",
    "ragged",
    "read_metadata",
    "release",
    "replace",
    "save",
    "shapes",
    "solve",
    "stack",
    "static",
    "sum_leaves",
    "unflatten_func_class",
    "unstack",
]
