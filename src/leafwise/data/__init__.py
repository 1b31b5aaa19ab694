"""The one way in for users' data: containers, masks, units and labels. Private."""

from leafwise.data._arguments import as_data, labelled_leaves
from leafwise.data._axes import axes_of, is_named
from leafwise.data._containers import as_array, is_container, may_hide_a_mask
from leafwise.data._doubts import check_mapped_axes, label_doubts
from leafwise.data._grid import Grid
from leafwise.data._ragged import is_only_padded, is_padded, ragged
from leafwise.data._units import as_floats, step_unit, unit_of

__all__ = [
    "Grid",
    "as_array",
    "as_data",
    "as_floats",
    "axes_of",
    "check_mapped_axes",
    "is_container",
    "is_named",
    "is_only_padded",
    "is_padded",
    "label_doubts",
    "labelled_leaves",
    "may_hide_a_mask",
    "ragged",
    "step_unit",
    "unit_of",
]
