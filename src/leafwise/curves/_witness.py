"""Whether a user's function still gives what it gave in the fit."""

from typing import Any, NamedTuple

from leafwise.curves._features import Floats
from leafwise.curves._grids import is_same_curve, traced_values
from leafwise.errors import _warn
from leafwise.functions import Calls, Trust


class Witness(NamedTuple):
    """The fitted curve of one row, its points, and its values there when the fit ended."""

    curve: Any
    sites: Any
    values: Floats

    @classmethod
    def of(cls, curve: Any, sites: Any) -> "Witness":
        return cls(curve, sites, traced_values(curve, Calls(trust=Trust.NONE), sites))

    def check(self) -> None:
        """Warn if they have changed. That may be meant, as to predict for another dose."""
        if not is_same_curve(self.of(self.curve, self.sites).values, self.values):
            _warn(
                "The curve's function gives other values than it did in this fit, so this is not "
                "the fitted curve. A variable that it reads has changed, as a loop's does.\n"
                "Make that variable an argument and hold it with fixed, or bind it with "
                "functools.partial."
            )
