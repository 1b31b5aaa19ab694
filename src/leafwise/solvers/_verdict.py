"""What the point where a fit has stopped really is."""

from leafwise.solvers._arrays import Array, anywhere, namespace, or_one
from leafwise.solvers._edges import on_bound, run_off
from leafwise.solvers._quadratic import Curvature, Eigenbasis
from leafwise.solvers._state import Geometry, State
from leafwise.solvers._status import Status
from leafwise.solvers._tolerances import CostTolerances


def verdict(
    state: State,
    axes: Eigenbasis,
    is_kink_minimum: Array,
    geometry: Geometry,
    tolerances: CostTolerances,
) -> tuple[Array, Array]:
    """The status, and the coordinate that has run off or along which the cost falls, or -1."""
    xp = namespace(state.x)
    is_stationary = (state.status == Status.CONVERGED) | is_kink_minimum
    downhill = xp.where(axes.kinds == Curvature.DOWNHILL, abs(axes.directions), 0).sum(axis=1)
    # A direction that leaves the box is no way down.
    leaves_box = anywhere(downhill * (on_bound(state.x, geometry) & ~geometry.held))
    is_saddle = is_stationary & anywhere(downhill) & ~leaves_box
    lost = run_off(state, geometry, tolerances)
    steepest = xp.where(is_saddle, (downhill * or_one(state.at.scale)).argmax(axis=0), -1)
    status = xp.where(is_saddle, Status.SADDLE, Status.CONVERGED)
    status = xp.where(is_stationary, xp.where(anywhere(lost), Status.STALLED, status), state.status)
    return status, xp.where(anywhere(lost), lost.argmax(axis=0), steepest)
