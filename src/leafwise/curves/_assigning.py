"""Which of several like shapes takes which feature, when ties tell them apart.

The guess knows nothing of ties, and hands out the features in order. A tie such as a ratio of areas
may hold only in another order, and a fit does not carry one peak past another.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._points import Points, flat
from leafwise.curves._start import Start
from leafwise.curves._terms import evaluate
from leafwise.params import Parameterization

Group = Sequence[Sequence[str]]
"""For each of some like shapes, the paths of its guessed fields."""

_EVERY_ORDER = 4
"""This many shapes have 24 orders, which are all tried. More are exchanged in pairs."""

_STRAIN = 25.0
"""In chi-square. Ties that hold cost a guess less than this, five errors, so its order stands."""

_SAME = 1.0
"""In chi-square. Fits this close are as good as each other, so the usual order is kept."""

_POINTS_AT_ONCE = 2**22
"""Bounds the memory that scoring a batch takes."""


def reassigned(
    start: Start,
    groups: Sequence[Group],
    tied: Mapping[str, Any],
    points: Points,
    fitted: Callable[[Start], Floats],
) -> Start:
    """With like shapes exchanged in the rows where that fits better. `fitted` gives their costs."""
    params = Parameterization(start.one, tied=tied)
    per_unit = 1 / np.maximum(flat(points.used).sum(axis=1), 1)

    def strained(trial: Start) -> Floats:
        return _squares(trial, points, lambda one: params.constrain(one, params.unconstrain(one)))

    best, least = start, strained(start)
    is_open = least > _squares(start, points, lambda one: one) * (1 + _STRAIN * per_unit)
    for _ in range(max(map(len, groups))):
        before = best
        for group in groups if is_open.any() else ():
            base = best
            for order in _orders(len(group)):
                trial = _exchanged(base if len(group) <= _EVERY_ORDER else best, group, order)
                if (is_better := is_open & ((cost := strained(trial)) < least)).any():
                    best, least = _chosen(is_better, trial, best), np.where(is_better, cost, least)
        if best is before:
            break
    if best is start:
        return start
    return _chosen(fitted(best) * (1 + _SAME * per_unit) < fitted(start), best, start)


def _orders(count: int) -> Iterator[Sequence[int]]:
    if count <= _EVERY_ORDER:
        yield from itertools.islice(itertools.permutations(range(count)), 1, None)
    else:
        for i, j in itertools.combinations(range(count), 2):
            yield [{i: j, j: i}.get(k, k) for k in range(count)]


def _exchanged(start: Start, group: Group, order: Sequence[int]) -> Start:
    moved = {
        path: start.rows[source]
        for paths, other in zip(group, order, strict=True)
        for path, source in zip(paths, group[other], strict=True)
    }
    return Start(start.one, start.rows | moved)


def _chosen(is_better: Any, new: Start, old: Start) -> Start:
    return Start(
        old.one, {k: np.where(is_better, new.rows[k].T, v.T).T for k, v in old.rows.items()}
    )


def _squares(start: Start, points: Points, changed: Callable[[Any], Any]) -> Floats:
    """Each row's weighted sum of squares about its changed curve; infinite if that has no value."""
    y = flat(points.y)
    sigma = np.broadcast_to(1.0 if points.sigma is None else flat(points.sigma), y.shape)

    def curve(rows: dict[str, Any], x: Any) -> Any:
        return evaluate(changed(Start(start.one, rows).model()), x)

    step, found = max(1, _POINTS_AT_ONCE // y.shape[1]), []
    for at in (slice(first, first + step) for first in range(0, len(y), step)):
        with jax.debug_nans(False), np.errstate(all="ignore"):
            rows = {path: values[at] for path, values in start.rows.items()}
            x = points.sites_of(np.arange(len(y))[at])
            misses = y[at] - np.asarray(jax.vmap(curve)(rows, x))
            found.append(np.sum((misses / sigma[at]) ** 2, axis=1, where=~np.isnan(y[at])))
    return np.asarray(np.nan_to_num(np.concatenate(found), nan=np.inf, posinf=np.inf))
