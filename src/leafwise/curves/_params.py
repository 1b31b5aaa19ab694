"""The `Parameterization` of a curve, from that of the curve together with its fitted noise."""

from collections.abc import Callable
from typing import Any

import jax

from leafwise.curves._terms import names_noise
from leafwise.errors import LeafwiseValueError
from leafwise.params import Parameterization, Reference, is_data, rules_from_state, rules_state
from leafwise.tree import walk


def params_of_curve(params: Parameterization, curve_in: Callable[[Any], Any]) -> Parameterization:
    """The same without the noise. `curve_in` takes the noise out of a model."""
    selection = params._selection
    if not is_data(selection):
        raise LeafwiseValueError(
            "params is not available for a fit that has both fitted noise and a tie by function "
            "or a bijector of your own.\nBuild the Parameterization on result.model."
        )
    curve, state = curve_in(selection.reference.blank()), rules_state(selection)
    numbers = {leaf.path: i for i, leaf in enumerate(walk(curve).leaves())}
    slots = {slot.path: slot for slot in selection.reference.slots}
    reference = Reference(jax.tree.structure(curve), tuple(slots[path] for path in numbers))
    state["leaves"] = {path: x for path, x in state["leaves"].items() if not names_noise(path)}
    state["ties"] = {path: x for path, x in state["ties"].items() if not names_noise(path)}
    return Parameterization._of(rules_from_state(state, reference, numbers))
