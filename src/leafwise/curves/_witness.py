"""Whether a user's function still gives what it gave in the fit."""

from typing import Any, NamedTuple

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._grids import traced_values
from leafwise.errors import _warn
from leafwise.functions import SAME_CURVE, Calls, Trust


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
        then, now = self.values, self.of(self.curve, self.sites).values
        allowed = SAME_CURVE * np.max(np.abs(then), where=np.isfinite(then), initial=0)
        if not np.allclose(now, then, 0, allowed, equal_nan=True):
            _warn(
                "The curve's function gives other values than it did in this fit, so this is not "
                "the fitted curve. A variable that it reads has changed, as a loop's does.\n"
                "Make that variable an argument and hold it with fixed, or bind it with "
                "functools.partial."
            )
