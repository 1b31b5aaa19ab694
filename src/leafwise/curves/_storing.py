"""What a curve's result knows beyond its fit, and how a checkpoint holds it."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._choosing import NOISES
from leafwise.curves._features import Floats
from leafwise.curves._form import PointForm
from leafwise.curves._points import Points
from leafwise.curves._witness import Witness
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import Deferred
from leafwise.fitting.results import FitRecord

VERSION = 2
"""Version 2 only adds keys and noises. A key that a file lacks reads as None."""

MODELS, PATHS = ("start",), ("units",)
"""Where the state holds the curve and its paths, apart from in the fit beneath it."""

_ERRORS = "sigma", "x_sigma", "covariance"


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """The data of a fit, and what was said of them.

    Attributes:
        noise: The name of the noise model.
        like: The starting curve of one fit.
        is_robust: Whether the cost is that of a robust loss, which no distribution describes.
        units: Of the entries, by name.
        surplus: For each row, how far the greatest log L lies above the restricted one that was
            maximised. None if the noise was not fitted in that way.
        witness: Of a curve that has a user's function in it. A file does not keep it.
    """

    points: Points
    noise: str
    like: Any
    is_robust: bool
    units: dict[str, str]
    surplus: Floats | None = None
    witness: Witness | None = None

    @property
    def is_deferred(self) -> bool:
        """Whether the points are those of a batch in chunks, and are read only if they must be."""
        return isinstance(self.points, Deferred)

    def loaded(self) -> "Setting":
        """With the points in memory."""
        points: Any = self.points
        return (
            dataclasses.replace(self, points=points.loaded())
            if isinstance(points, Deferred)
            else self
        )

    def merged(self, other: "Setting", is_other: NDArray[np.bool_]) -> "Setting":
        """With the flagged rows of another, which must have the same data where both have any."""
        is_other, surplus = is_other.reshape(self.points.batch), self.surplus
        if surplus is not None and other.surplus is not None:
            surplus = np.where(is_other, other.surplus, surplus)
        if self.noise != other.noise:
            raise _unlike("noise")
        if self.is_deferred:  # its rows are fitted again from this call's own starts
            raise LeafwiseValueError(
                "merge compares the data of two results, but these are in chunks.\nMerge their "
                "maps from to_xarray, as b.where(~(a.cost <= b.cost) & b.cost.notnull(), a), or "
                "load the data first."
            )
        ours, theirs = self.points, other.points
        if not np.array_equal(ours.widths, theirs.widths):
            raise _unlike("bins")
        if ours.covariance is not None and not np.array_equal(
            ours.covariance, np.asarray(theirs.covariance), equal_nan=True
        ):
            raise _unlike("covariance")
        both = np.asarray(ours.used.any(axis=-1) & theirs.used.any(axis=-1))
        for name, a, b in zip(
            ("y", "sigma", "x_sigma", *"x" * len(ours.variables)),
            *((x.y, x.sigma, x.x_sigma, *x.variables) for x in (ours, theirs)),
            strict=False,
        ):
            if (a is None) != (b is None) or (a is not None and a.shape[-1] != b.shape[-1]):
                raise _unlike(name)
            if a is not None and ((a != b) & ~(np.isnan(a) & np.isnan(b)) & both[..., None]).any():
                raise _unlike(name)

        def chosen(a: Any, b: Any) -> Any:
            """A row with no points has only stand-ins for its x and its errors."""
            return a if a is None or np.array_equal(a, b) else np.where(is_other[..., None], b, a)

        points = dataclasses.replace(
            ours,
            variables=tuple(np.broadcast_arrays(*map(chosen, ours.variables, theirs.variables))),
            y=chosen(ours.y, theirs.y),
            sigma=chosen(ours.sigma, theirs.sigma),
            x_sigma=chosen(ours.x_sigma, theirs.x_sigma),
        )
        return dataclasses.replace(self, points=points, surplus=surplus)

    def with_surplus(self, restricted: FitRecord, plain: FitRecord) -> "Setting":
        """That of a fit by the restricted likelihood, given the same fit by the plain one."""
        surplus = np.nan_to_num((restricted.batch.deviance - plain.batch.deviance) / 2)
        return dataclasses.replace(self, surplus=surplus.reshape(self.points.batch))

    def rows(self, positions: NDArray[np.intp]) -> "Setting":
        """That of the rows at these flat positions, in their shape."""
        surplus = None if self.surplus is None else np.asarray(self.surplus.ravel()[positions])
        some = dataclasses.replace(self, points=self.points.rows(positions), surplus=surplus)
        return some if positions.ndim else some.loaded()


def _unlike(what: str) -> LeafwiseValueError:
    return LeafwiseValueError(
        f"The two results differ in their {what}, so their costs cannot be compared.\n"
        "Fit the same data again, changing only the starts, the limits or where."
    )


def to_state(setting: Setting) -> dict[str, Any]:
    """docs/checkpoint-format.md specifies this state."""
    points, form = setting.points, setting.points.form
    return {
        "x": list(points.variables) if form.is_tuple else points.variables[0],
        **{name: getattr(points, name) for name in ("y", *_ERRORS)},
        "axis": form.axes[0] if len(form.axes) == 1 else list(form.axes),
        "point_shape": list(form.shape),
        "point_dims": list(form.dims),
        "is_complex": form.is_complex,
        "widths": list(points.widths) or None,
        "members": points.members,
        "table_length": points.table_length,
        "labels": list(points.names),
        "data_units": list(points.units),
        "noise": setting.noise,
        "start": setting.like,
        "is_robust": setting.is_robust,
        "units": dict(setting.units),
        "surplus": setting.surplus,
    }


def from_state(state: dict[str, Any], batch: tuple[int, ...]) -> Setting:
    """The setting whose state this is, for fits of this shape."""
    is_tuple, y = isinstance(state["x"], list), np.asarray(state["y"], float)
    variables = tuple(np.asarray(x, float) for x in (state["x"] if is_tuple else [state["x"]]))
    sigma, x_sigma, covariance = (
        None if state[name] is None else np.asarray(state[name], float) for name in _ERRORS
    )
    if state["noise"] not in NOISES:
        raise ValueError(f"its noise is {state['noise']!r}")
    shapes = {array.shape for array in (*variables, sigma, x_sigma) if array is not None}
    if not y.ndim or y.shape[:-1] != batch or not shapes <= {y.shape, y.shape[-1:]}:
        raise ValueError("its data do not have a row for each fit and a column for each point")
    form = PointForm(
        tuple(map(int, np.ravel(state["axis"]))),
        tuple(map(int, state.get("point_shape") or y.shape[-1:])),
        tuple(map(str, state.get("point_dims") or ())),
        is_tuple,
        bool(state.get("is_complex")),
    )
    names, data_units = (tuple(map(str, state[key])) for key in ("labels", "data_units"))
    is_whole = len(names) == len(data_units) == len(variables) + 1
    if not is_whole or form.size * (1 + form.is_complex) != y.shape[-1]:
        raise ValueError("its data do not have the form that it describes")
    members, length = state.get("members"), state.get("table_length")
    if members is not None:
        members = np.asarray(members, np.intp).reshape(*batch, form.size)
    widths = tuple(np.asarray(width, float) for width in state.get("widths") or ())
    if widths and [width.shape for width in widths] != [y.shape[-1:]] * len(variables):
        raise ValueError("its bins do not have a width for each variable and point")
    points = Points(
        variables, y, sigma, x_sigma, covariance, form, names, data_units, members, length, widths
    )
    units = {str(name): str(unit) for name, unit in state["units"].items()}
    surplus = None if state.get("surplus") is None else np.reshape(state["surplus"], batch)
    return Setting(points, state["noise"], state["start"], bool(state["is_robust"]), units, surplus)
