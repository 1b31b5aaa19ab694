"""Bins in place of x, and the integral of a curve over each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._form import Sites
from leafwise.curves._profiles import Values, namespace
from leafwise.data import Axis, as_floats, axes_of, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.nodes import model
from leafwise.tree import is_instance

_NODES_IN_BIN, _NODES_IN_PIXEL = 8, 4
"""Of Gauss-Legendre, along each variable. They integrate a Gaussian to 1e-3 of its fullest bin if
its sigma is over 0.13 of a bin, or 0.33 of a pixel."""


@model(name="leafwise.Bins")
class Bins:
    """Bins between these `edges`, to pass in place of x. The curve is integrated over each.

    For pixels, pass a tuple with one for each variable. As with `np.meshgrid`, the first runs along
    the last axis of the image.
    """

    edges: Any

    def __post_init__(self) -> None:
        edges = as_floats(self.edges, "edges", unit_of(self.edges))
        if edges.ndim != 1 or edges.size < 2:
            raise LeafwiseValueError(
                f"edges has shape {edges.shape}.\nGive one row, with one more edge than there are "
                "bins. For pixels, pass a tuple of Bins."
            )
        steps = np.diff(edges) * np.sign(edges[-1] - edges[0])
        for at in np.flatnonzero(~(np.isfinite(steps) & (steps > 0)))[:1]:
            raise LeafwiseValueError(
                f"edges[{at}] and edges[{at + 1}] are {edges[at]:g} and {edges[at + 1]:g}.\nGive "
                "finite edges that all ascend, or all descend. To leave a bin out, make its y NaN."
            )


def bins_in(x: Any) -> tuple[Bins, ...]:
    """One for each variable of a user's x, or none."""
    each = tuple(x) if isinstance(x, tuple | list) else (x,)
    found = tuple(variable for variable in each if isinstance(variable, Bins))
    if found and (len(found) < len(each) or isinstance(x, list)):
        raise LeafwiseValueError(
            "x has Bins in a list, or among other variables.\nPass one Bins, which serves every "
            "row of a batch, or a tuple that has Bins for each variable."
        )
    return found


def middles_and_widths(edges: Sequence[Floats]) -> tuple[list[Floats], list[Floats]]:
    """The middles and widths of the bins along each variable, in the shape of the points."""

    def spread(rows: list[Floats]) -> list[Floats]:
        return list(np.meshgrid(*rows[::-1], indexing="ij"))[::-1]

    return spread([(e[1:] + e[:-1]) / 2 for e in edges]), spread([abs(np.diff(e)) for e in edges])


def unbinned(x: Any, axes: Sequence[Axis], axis: Any) -> tuple[Any, list[Floats]]:
    """The middles of the bins in place of x, and their widths. `axes` are those of one fit's y."""
    units = [unit_of(each.edges) for each in bins_in(x)]
    edges = [as_floats(each.edges, "edges", u) for each, u in zip(bins_in(x), units, strict=True)]
    shape, dims = tuple(each.length for each in axes), [each.name for each in axes]
    names = [own.name for each in bins_in(x) for own in axes_of(each.edges)]
    along = usual = list(range(len(edges)))[::-1]
    if len(names) == len(edges) == len({*names} & {*dims} - {None}) == len(dims):
        along = [dims.index(name) for name in names]
    middles, widths = (
        [np.moveaxis(v, usual, along) for v in each] for each in middles_and_widths(edges)
    )
    if middles[0].shape != shape:
        fix = "Give one more edge than there are bins."
        if isinstance(x, tuple):
            fix += " The first Bins run along the last axis, so transpose what histogram2d gives."
        raise LeafwiseValueError(
            f"x has bins of shape {middles[0].shape}, but y has points of shape {shape} along axis "
            f"{axis!r}.\n{fix}"
        )
    for own, at in zip(edges, along, strict=True):
        _check_order(own, axes[at].labels)
    given = tuple(m if u is None else m * u for m, u in zip(middles, units, strict=True))
    return given if isinstance(x, tuple) else given[0], widths


def _check_order(edges: Floats, index: Any) -> None:
    """Refuse a y whose own labels lie among the edges, but in another order."""
    if index is None or is_instance(index, "pandas", "RangeIndex"):
        return
    places = np.array([getattr(label, "mid", label) for label in index])
    if places.dtype.kind in "fiu" and edges.min() <= places.min() and places.max() <= edges.max():
        for at in np.flatnonzero(np.diff(places.astype(float)) * np.diff(edges)[1:] < 0)[:1]:
            raise LeafwiseValueError(
                f"y has the label {index[at]} before {index[at + 1]}, but its bins run from "
                f"{edges[0]:g} to {edges[-1]:g}.\nPut y in the order of the edges, as with "
                "sort_index() or sortby()."
            )


def over_bins(
    curve: Callable[[Sites], Values], sites: Sites, effort: int, *, is_pointwise: bool
) -> Values:
    """The integral over each bin, as a row. `effort` multiplies the nodes.

    A curve that `is_pointwise` takes all the nodes of a row at once, which XLA compiles far sooner.
    Any other is called for each node with an x of the usual shape, so that it can hold a value for
    each point. So are images, which then make quicker native code.
    """
    count = _NODES_IN_BIN if len(sites.widths) == 1 else _NODES_IN_PIXEL
    nodes, weights = np.divide(np.polynomial.legendre.leggauss(count * effort), 2)
    if effort > 1 and len(sites.widths) == 1:
        # A check crowds its nodes at the edges, where all of a catch-all bin's content may lie.
        nodes, weights = np.divide(np.polynomial.legendre.leggauss(2 * count * effort), 2)
        turn = 2 * np.pi * nodes
        nodes, weights = nodes + np.sin(turn) / (2 * np.pi), weights * (1 + np.cos(turn))
    picks = np.indices([len(nodes)] * len(sites.widths)).reshape(len(sites.widths), -1)
    dtype = sites.widths[0].dtype
    offsets, shares = nodes[picks].astype(dtype), weights[picks].prod(axis=0).astype(dtype)

    def at(offsets: Any) -> Values:
        each = zip(sites.variables, sites.widths, offsets, strict=True)
        variables = tuple(middle + width * offset for middle, width, offset in each)
        return curve(Sites(variables, sites.is_tuple, sites.is_complex))

    if is_pointwise and len(sites.widths) == 1 and not sites.is_complex:
        values = at(offsets.reshape(*offsets.shape, *[1] * len(sites.shape)))
        mean = (values.reshape(len(shares), -1) * shares[:, None]).sum(axis=0)
    else:
        mean = sum(at(place) * share for place, share in zip(offsets.T, shares, strict=True))
    sizes = math.prod(width.reshape(-1) for width in sites.widths)
    return mean * (namespace(sizes).tile(sizes, 2) if sites.is_complex else sizes)
