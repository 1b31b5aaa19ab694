"""Starting values for a sum of shapes, for all the rows of a batch at once.

Shapes are placed one at a time, each at the candidate that best fits what the others leave. Each is
polished before the next is placed, so that a strong feature leaves no remnant to be mistaken for a
weak one. For peaks that stand clear of the noise and of each other, that is all. Other rows try
several arrangements.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise import solvers
from leafwise.curves._features import Floats, frequency, span
from leafwise.curves._parts import DETUNING, CurvePart, like_parts, sort_like_parts
from leafwise.curves._responses import mean_row
from leafwise.curves._separable import LinearFit, Placed, Positions, Separable, own
from leafwise.curves._shapes import (
    Basis,
    Exponential,
    Fields,
    PowerLaw,
    Sine,
    is_peak,
    linear_shape,
    with_fields,
)
from leafwise.errors import LeafwiseValueError
from leafwise.tree import join, quoted

_POINTS_AT_ONCE = 2**16
"""Rows are taken in blocks of about this many points. Larger ones leave the cache, and smaller ones
spend their time in Python."""

_ROUGH, _FAIR, _FINE = 3.0, 1.0, 1e-5
"""How near polishing comes to the minimum, in standard errors: to place the next shape, to compare
two arrangements, and to finish a decay or a power law. Far from the data, the amplitude of those
changes by decades within one error, and a fit would crawl along that curve."""

_REWEIGHTINGS = 2
"""Weighted by its own curve, least squares tends to the Poisson fit, by digits at a time."""

_SIDELOBE = 1 / 3
"""A sine under this share of another's amplitude may be only its sidelobe, which reaches 0.22."""

_CLEAR_GAIN = 25.0
"""In chi-square. Noise does not gain this much, five errors, anywhere that a shape can be put."""

_MOST_GAIN = 1e100
"""That of a shape in an exact fit. It outweighs any other, and can still be added up."""

_OVERLAP = 0.01
"""A shape whose squared cosines with the others add up to this may have a wrong share of them."""

_CORRELATED = 1.0
"""In standard errors. Residuals whose neighbours are this alike may hide a missed feature."""


class Guess(NamedTuple):
    """Each part's fields, and each row's cost.

    Attributes:
        gains: What each part alone takes off each row's chi-square, of shape (rows, parts).
        is_clear: Which rows have no shape that is as faint as the noise, or overlaps another.
    """

    fields: list[Fields]
    cost: Floats
    gains: Floats
    is_clear: NDArray[np.bool_]


def guess(
    parts: Sequence[CurvePart], x: Floats, y: Floats, weights: Floats, *, counts: bool
) -> list[Fields]:
    """Each part's fields, with a row for each row of `y`. Missing points have no weight."""
    if len(x) == 1 < len(y) and any(part.lens for part in parts) and all(map(_is_common, parts)):
        found = _guess_apart(parts, x, *mean_row(x, y, weights), counts=False)
    else:
        found = _guess_apart(parts, x, y, weights, counts)
    each = zip(parts, found.fields, found.gains.T, strict=True)
    shared = [_shared_fields(part, fields, gains) for part, fields, gains in each]
    if not any(shared) and len(found.cost) == len(y):
        return found.fields
    # The other fields are guessed again to suit those. Like parts keep the features they had.
    alike, held = [part for group in like_parts(parts) for part in group], []
    for part, fields, common in zip(parts, found.fields, shared, strict=True):
        hints = {k: fields[k] for k in part.searched[:1] if part in alike and k in fields}
        held.append(part.with_given(hints | common, held=common))
    again = _guess_apart(held, x, y, weights, counts).fields
    return [
        fields | {name: value.repeat(len(y)) for name, value in common.items()}
        for fields, common in zip(again, shared, strict=True)
    ]


def _is_common(part: CurvePart) -> bool:
    """Whether a part differs between the rows only in its scale.

    It is then best found in their mean, since one row may have too few counts to show two decays.
    """
    by_row = [*part.given.values(), *(part.lens.by_row.values() if part.lens else ())]
    by_row += [] if part.values is None else [part.values]
    is_alike = not part.row_limits and all(len(values) == 1 for values in by_row)
    return is_alike and set(part.searched) <= part.shared | part.held


def _shared_fields(part: CurvePart, fields: Fields, gains: Floats) -> Fields:
    """Those of the median row, when each row weighs what the part gains there beyond chance."""
    names = [name for name in part.searched if name in part.shared and name in fields]
    if not names:
        return {}
    order = np.argsort(fields[names[0]])
    beyond = np.maximum(gains - _CLEAR_GAIN, 0)
    running = np.cumsum((beyond if beyond.any() else gains)[order])
    row = order[np.searchsorted(running, running[-1] / 2)]
    return {name: fields[name][row, None] for name in names}


def _guess_apart(
    parts: Sequence[CurvePart], x: Floats, y: Floats, weights: Floats, counts: bool
) -> Guess:
    def search(
        parts: Sequence[CurvePart], rows: Positions, method: Callable[[_Placement], LinearFit]
    ) -> Guess:
        blocks, step = [], max(1, _POINTS_AT_ONCE // y.shape[1])
        for some in np.split(rows, range(step, len(rows), step)):
            block = _Placement(parts, own(x, some), y[some], own(weights, some), some)
            with np.errstate(all="ignore"):
                solution = method(block)
                blocks.append(block.finished(block.for_counts(solution) if counts else solution))
        joined: Guess = jax.tree.map(lambda *each: np.concatenate(each), *blocks)
        return joined

    rows, searched = np.arange(len(y)), [part for part in parts if part.searched]
    if all(map(_is_peak, searched)):
        found = search(parts, rows, _Placement.in_turn)
        if len(searched) > 1 and (rows := rows[~found.is_clear]).size:
            _put(found, rows, search(parts, rows, _Placement.arranged))
        return found
    found = search(parts, rows, _Placement.arranged)
    if (detuned := [part.detuned() for part in parts]) != list(parts):
        other = search(detuned, rows, _Placement.arranged)
        is_better = found.cost > other.cost * (1 + _CLEAR_GAIN / y.shape[1])
        rows = rows[is_better & _is_on_sidelobe(parts, found, other)]
        _put(found, rows, jax.tree.map(lambda values: values[rows], other))
    return found


def _put(found: Guess, rows: Positions, some: Guess) -> None:
    for old, new in zip(jax.tree.leaves(found), jax.tree.leaves(some), strict=True):
        old[rows] = new


def _is_on_sidelobe(parts: Sequence[CurvePart], hinted: Guess, detuned: Guess) -> NDArray[np.bool_]:
    """A fit finds a frequency only from within one cycle over the range of x. A hint further out
    ends on a sidelobe, and then gives way to the peak near it."""
    is_lost, is_near = np.zeros(len(hinted.cost), bool), np.ones(len(hinted.cost), bool)
    for part, old, new in zip(parts, hinted.fields, detuned.fields, strict=True):
        if part.detuned() is not part:
            ratio = new["frequency"] / part.given["frequency"][:, 0]
            is_near &= (ratio <= DETUNING) & (ratio >= 1 / DETUNING)
            is_lost |= abs(old.get("amplitude", 0)) < _SIDELOBE * abs(new.get("amplitude", 1))
    return is_lost & is_near


def _is_peak(part: CurvePart) -> bool:
    return is_peak(part.shape)


class _Placement(Separable):
    """The search for where the parts lie in some rows."""

    def begin(self) -> tuple[LinearFit, list[CurvePart], list[CurvePart]]:
        """The parts with nothing to search for, placed; then those with hints, and the rest."""
        # Broad shapes go before peaks, which would otherwise be spent on the background.
        waiting = sorted((part for part in self.parts if part.searched), key=_is_peak)
        found = self.solve({part: {} for part in self.parts if not part.searched})
        return found, [p for p in waiting if p.is_hinted], [p for p in waiting if not p.is_hinted]

    def in_turn(self) -> LinearFit:
        """Each part where most is left over."""
        found, hinted, loose = self.begin()
        for i, part in enumerate(order := hinted + loose):
            found = self.place(self.polish(found, _ROUGH, [order[i - 1]]) if i else found, part)
        return found

    def arranged(self) -> LinearFit:
        """The best of several orders of placing, each with blends split and all parts polished."""
        found, hinted, loose = self.begin()
        is_mixed = len({type(part.shape) for part in loose}) > 1
        followed = self.follow(found, hinted)
        best = self.grow(followed, loose)
        if is_mixed:
            best = best.improved(self.grow(followed, loose[::-1]))
        broad = [part for part in loose if not _is_peak(part)]
        if hinted and broad:  # a hinted peak that goes first may be spent on the background
            followed = self.follow(self.grow(found, broad), hinted)
            best = best.improved(self.grow(followed, list(filter(_is_peak, loose))))
        for part in hinted + loose if len(hinted + loose) > 2 or is_mixed else ():
            if (rows := np.flatnonzero(self.is_doubtful(best, part))).size:
                best = best.improved(self.rows(rows).again(best.take(rows), part), rows)
        return self.polish(best, _FINE) if any(map(self.is_far_out, hinted + loose)) else best

    def is_far_out(self, part: CurvePart) -> bool:
        """Whether a part's amplitude may describe it far from the data: at x = 0, or at 1."""
        if isinstance(part.shape, Exponential):
            return bool((abs(self.x[:, :1]) > span(self.x)).any())
        return isinstance(part.shape, PowerLaw)

    def follow(self, found: LinearFit, hinted: Sequence[CurvePart]) -> LinearFit:
        """With the parts that have hints: at the features near those, or right on them."""
        if not hinted:
            return found
        found = functools.reduce(self.place, hinted, found)
        best = self.polish(found, _FAIR)
        peaks = [part for part in hinted if _is_peak(part) and "center" in part.given]
        if len(peaks) > 1:
            trial = self.solve(found.placed | self.side_by_side(found.placed, peaks))
            best = best.improved(self.polish(trial, _FAIR))
        return best

    def side_by_side(self, placed: Placed, peaks: Sequence[CurvePart]) -> Placed:
        """Peaks at their given centres, no wider than the gaps. A blend shows only one bump."""
        given = {
            p: {k: own(p.given[k], self.positions) for k in placed[p] if k in p.given}
            for p in peaks
        }
        widest = functools.reduce(
            np.fmax, (with_fields(p.shape, placed[p])._rough_fwhm() for p in peaks)
        )
        found = {}
        for part, hints in given.items():
            gaps = (abs(hints["center"] - given[p]["center"]) for p in peaks)
            fwhm = functools.reduce(np.fmin, (np.where(gap, gap, np.inf) for gap in gaps), widest)
            widths = {k: v + np.zeros_like(fwhm) for k, v in part.shape._widths(fwhm).items()}
            found[part] = part.limited(widths | hints)
        return found

    def grow(self, found: LinearFit, parts: Sequence[CurvePart]) -> LinearFit:
        return functools.reduce(self.add, parts, found)

    def again(self, found: LinearFit, part: CurvePart) -> LinearFit:
        """With a part taken out and added again."""
        others = {p: fields for p, fields in found.placed.items() if p is not part}
        return self.add(self.solve(others, found), part)

    def add(self, others: LinearFit, part: CurvePart) -> LinearFit:
        """With one more part: where most is left over, or as half of one like it."""
        found = self.polish(self.place(others, part), _FAIR)
        like = [p for p in others.placed if type(p.shape) is type(part.shape) and not p.is_hinted]
        if like and not part.is_hinted and hasattr(part.shape, "_halves"):
            found = found.improved(self.polish(self.split(others, like, part), _FAIR))
        return found

    def split(self, found: LinearFit, like: Sequence[CurvePart], part: CurvePart) -> LinearFit:
        """With `part` as half of that one of `like` under which the residuals are most alike."""
        places, left = found.places(), found.residuals
        sizes = abs(found.columns[:, [places[p].start for p in like], 1:])
        misfits = np.vecdot(sizes, (left[:, 1:] * left[:, :-1])[:, None])
        worst = np.nan_to_num(misfits / np.linalg.norm(sizes, axis=-1)).argmax(axis=1)[:, None]
        whole = {
            name: np.take_along_axis(np.hstack([found.placed[p][name] for p in like]), worst, 1)
            for name in part.searched
        }
        first, second = with_fields(part.shape, whole)._halves()
        trial = found.placed | {part: part.limited(second)}
        for i, other in enumerate(like):
            half = other.limited(first)
            trial[other] = {k: np.where(worst == i, half[k], v) for k, v in trial[other].items()}
        return self.solve(trial)

    def place(self, found: LinearFit, part: CurvePart) -> LinearFit:
        return self.with_best(found, part, self.candidates(part, found.residuals))

    def candidates(self, part: CurvePart, residuals: Floats) -> Fields:
        """Each searched field, with shape (rows or 1, candidates)."""
        given = {name: own(values, self.positions) for name, values in part.given.items()}
        hints = given | ({part.linear: self.sign(part)} if part.linear else {})
        x, weights = part.own_x(self.x), self.weights
        if "center" in part.limits and part.sites is None:
            lower, upper = part.limits_at("center", self.positions)
            weights = weights * (x >= lower) * (x <= upper)
        left = residuals / np.where(self.roots > 0, self.roots, np.inf)
        if isinstance(part.shape, Sine) and "frequency" in part.limits.keys() - given.keys():
            hints["frequency"] = frequency(x, left, weights, part.limits["frequency"])
        offered = part.offered(hints, x, left, weights, self.positions)
        offered = given | dict(offered) | {name: given[name] for name in part.held}
        for name in (name for name in part.searched if name not in offered):
            raise LeafwiseValueError(
                f"{quoted(join(part.path, '.' + name))} is None, and "
                f"{type(part.shape).__name__}.guess gives nothing for it.\n"
                "Give it a starting value, or return candidates for it."
            )
        arrays = np.broadcast_arrays(*(np.array(offered[k], float, ndmin=2) for k in part.searched))
        found = part.limited(dict(zip(part.searched, arrays, strict=True)))
        for name in part.row_limits.keys() & found.keys():
            lower, upper = part.limits_at(name, self.positions)
            found[name] = np.fmin(np.fmax(found[name], lower), upper)
        return dict(zip(found, np.broadcast_arrays(*found.values()), strict=True))

    def is_doubtful(self, found: LinearFit, part: CurvePart) -> NDArray[np.bool_]:
        """Which rows have this part unclear, or residuals as alike as a missed feature leaves."""
        left = found.residuals
        alike = np.vecdot(left[:, 1:], left[:, :-1]) * np.sqrt(left.shape[1])
        is_clear = self.clarity(found)[1][:, self.parts.index(part)]
        return np.asarray(~is_clear | (alike > _CORRELATED * found.cost))

    def clarity(self, found: LinearFit) -> tuple[Floats, NDArray[np.bool_]]:
        """Each part's gain, and whether it stands clear of the noise and of the other shapes."""
        first = [at.start for at in found.places().values()]
        is_searched = np.array([bool(part.searched) for part in self.parts])
        products = found.gram[:, first][..., first]
        squares = np.einsum("...ii->...i", products)
        cosines = products / np.sqrt(squares[:, None]) / np.sqrt(squares[..., None])
        overlaps = np.sum(cosines[..., is_searched] ** 2, axis=-1) - 1
        gram = solvers.lanes_last(found.gram, 2)
        inverse = solvers.regress(gram, np.broadcast_to(np.eye(len(gram))[..., None], gram.shape))
        variances = solvers.diagonal(inverse).T * found.cost[:, None] / self.y.shape[1]
        gains = np.nan_to_num(found.coefficients**2 / variances, posinf=_MOST_GAIN)[:, first]
        return gains, (gains > _CLEAR_GAIN) & (overlaps < _OVERLAP) | ~is_searched

    def for_counts(self, found: LinearFit) -> LinearFit:
        """Nearer the maximum of the Poisson likelihood, where a fit would be slow to reach it."""
        search = self
        for _ in range(_REWEIGHTINGS if any(map(self.is_far_out, self.parts)) else 0):
            weights = (self.weights > 0) / np.fmax(search.curve(found), 1)
            search = _Placement(self.parts, self.x, self.data, weights, self.positions)
            found = search.polish(search.solve(found.placed), _FINE)
        return search.lifted(found)

    def curve(self, found: LinearFit) -> Floats:
        """The sum of the parts, and NaN where a point is missing."""
        return (self.y - found.residuals) / self.roots

    def lifted(self, found: LinearFit) -> LinearFit:
        """With any background raised until the curve is nowhere under one count in the whole row.

        Least squares often takes a faint background below zero, where counts have no likelihood.
        """
        for part, at in found.places().items():
            if isinstance(part.shape, Basis) and part.linear in part.guessed:
                lowest = np.min(self.curve(found), axis=1, where=self.roots > 0, initial=np.inf)
                coefficients = found.coefficients.copy()
                lift = np.maximum(1 / self.y.shape[1] - lowest, 0)[:, None]
                least = 1 if part.sizes is None else part.sizes.min()
                coefficients[:, at] += lift / least * part.shape._level()
                return found._replace(coefficients=coefficients)
        return found

    def finished(self, found: LinearFit) -> Guess:
        each = {}
        for part, at in found.places().items():
            fields = found.placed[part]
            if part.linear:
                fields = fields | {part.linear: found.coefficients[:, at]}
            if (origin := part.origin(self.x)) is not None:
                fields = fields | with_fields(part.shape, fields)._moved(origin)
            each[part] = {
                name: values.reshape(-1, *linear_shape(part.shape))
                for name, values in fields.items()
                if name in part.guessed
            }
        sort_like_parts(each)
        searched = [part for part in self.parts if part.searched]
        if len(searched) > 1 or any(part.shared for part in searched):
            gains, is_clear = self.clarity(found)
        else:  # nothing will read them
            gains = np.zeros((len(self.y), len(self.parts)))
            is_clear = gains == 0
        return Guess(list(each.values()), found.cost, gains, np.asarray(is_clear.all(axis=1)))
