"""The one way in for users' data: containers, masks, units and labels. Private."""

from leafwise.data._arguments import as_data, labelled_leaves
from leafwise.data._axes import Axis, axes_of, is_named
from leafwise.data._containers import as_array, is_container, is_lazy, may_hide_a_mask
from leafwise.data._doubts import check_mapped_axes, label_doubts
from leafwise.data._grid import Grid
from leafwise.data._labels import (
    Labels,
    labels_from_state,
    labels_of,
    labels_of_mapped,
    labels_state,
    unused,
)
from leafwise.data._matching import is_by_label, located, per_row
from leafwise.data._ragged import is_only_padded, is_padded, ragged
from leafwise.data._tables import PADDING, Groups, column, grouped
from leafwise.data._units import as_floats, as_numbers, step_unit, unit_of, unit_text

__all__ = [
    "PADDING",
    "Axis",
    "Grid",
    "Groups",
    "Labels",
    "as_array",
    "as_data",
    "as_floats",
    "as_numbers",
    "axes_of",
    "check_mapped_axes",
    "column",
    "grouped",
    "is_by_label",
    "is_container",
    "is_lazy",
    "is_named",
    "is_only_padded",
    "is_padded",
    "label_doubts",
    "labelled_leaves",
    "labels_from_state",
    "labels_of",
    "labels_of_mapped",
    "labels_state",
    "located",
    "may_hide_a_mask",
    "per_row",
    "ragged",
    "step_unit",
    "unit_of",
    "unit_text",
    "unused",
]
