"""A bounded trust-region method, as one pure step on vectors."""

from typing import NamedTuple

import jax

from leafwise.solvers import _edges
from leafwise.solvers._arrays import or_one
from leafwise.solvers._namespace import ABSENT, namespace
from leafwise.solvers._quadratic import Algebra, Quadratic
from leafwise.solvers._state import Geometry, State, StoppingCriteria
from leafwise.solvers._status import RUNNING, Status
from leafwise.solvers._step import propose
from leafwise.solvers._termination import conclude, note_progress
from leafwise.solvers._tolerances import CostKind
from leafwise.solvers._trust_region import is_finite, judge


class Solver(NamedTuple):
    """The method for one way of holding a quadratic, and one kind of cost."""

    algebra: Algebra
    kind: CostKind

    def advance(
        self, before: State, found: Quadratic, geometry: Geometry, criteria: StoppingCriteria
    ) -> State:
        """The next state, given the quadratic at the trial.

        Of a lane that had already stopped, only `status` stays meaningful.
        """
        xp = namespace(before.x)
        if before.at.matrix is ABSENT:
            blank = jax.tree.map(xp.zeros_like, found.matrix)
            before = before._replace(at=before.at._replace(matrix=blank))
        state, accepted = judge(
            before, found, geometry, self.kind.tolerances(before, geometry, criteria)
        )
        tolerances = self.kind.tolerances(state, geometry, criteria)
        running, finite = before.status == RUNNING, is_finite(state.at)
        free = _edges.free(state, geometry, tolerances) & running & finite
        landing = before.trial.blocked & accepted
        trial, damping, newton = propose(self.algebra, state, geometry, free, landing)
        state = state._replace(trial=trial, region=state.region._replace(damping=damping))
        state = note_progress(before, state, accepted, newton.decrement, tolerances)
        state = conclude(self.algebra, self.kind, state, criteria, free, newton, tolerances)
        status = xp.where(finite, state.status, Status.NON_FINITE)
        distance = xp.sqrt(xp.abs(newton.decrement) / or_one(tolerances.variance))
        return state._replace(status=xp.where(running, status, before.status), distance=distance)
