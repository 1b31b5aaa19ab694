"""Any pytree: paths, selectors, comparison and buffers. Private; import from `leafwise`."""

from leafwise.tree._access import get, paths, replace
from leafwise.tree._arrays import (
    NUMPY_TYPES,
    PYTHON_NUMBERS,
    aligned_bytes,
    as_arrays,
    check_not_narrowed,
    check_not_released,
    check_only_numbers,
    host_numbers,
    is_array,
    is_concrete,
    is_numeric,
    is_random_key,
    is_released,
    kind_name,
    plain_numpy,
    sum_leaves,
)
from leafwise.tree._classes import ClassInfo, Parts, class_info, record_class, registered_classes
from leafwise.tree._describe import Description, describe, device_name
from leafwise.tree._diff import Difference, compare, compare_leaves, diff, short_repr
from leafwise.tree._equinox import is_placeholder, layer_settings
from leafwise.tree._labels import labels
from leafwise.tree._meaning import Meaning, astropy_unit, is_instance, meaning_of
from leafwise.tree._objects import attributes_of, slots_of, why_a_leaf
from leafwise.tree._pack import Packed, pack, packed_names
from leafwise.tree._release import buffers_of, owned, release
from leafwise.tree._select import (
    Indices,
    ends_in_wildcard,
    entry_name,
    has_wildcard,
    match_path,
    nearest,
    picked_positions,
    picked_shape,
    select,
)
from leafwise.tree._settings import SETTING_NAMES, current_settings
from leafwise.tree._stack import stack, unstack
from leafwise.tree._statics import (
    PLAIN_TYPES,
    can_change,
    check_static,
    fingerprint,
    node_data,
    same_static,
)
from leafwise.tree._stored import StoredClass, register_stored, stored_class, stored_classes
from leafwise.tree._table import Table, printable
from leafwise.tree._tolerance import Tolerance
from leafwise.tree._walk import MAX_DEPTH, Node, flatten, join, key_step, quoted, walk
from leafwise.tree._wrappers import conversion_factor, in_unit, is_quantity, is_wrapper

__all__ = [
    "MAX_DEPTH",
    "NUMPY_TYPES",
    "PLAIN_TYPES",
    "PYTHON_NUMBERS",
    "SETTING_NAMES",
    "ClassInfo",
    "Description",
    "Difference",
    "Indices",
    "Meaning",
    "Node",
    "Packed",
    "Parts",
    "StoredClass",
    "Table",
    "Tolerance",
    "aligned_bytes",
    "as_arrays",
    "astropy_unit",
    "attributes_of",
    "buffers_of",
    "can_change",
    "check_not_narrowed",
    "check_not_released",
    "check_only_numbers",
    "check_static",
    "class_info",
    "compare",
    "compare_leaves",
    "conversion_factor",
    "current_settings",
    "describe",
    "device_name",
    "diff",
    "ends_in_wildcard",
    "entry_name",
    "fingerprint",
    "flatten",
    "get",
    "has_wildcard",
    "host_numbers",
    "in_unit",
    "is_array",
    "is_concrete",
    "is_instance",
    "is_numeric",
    "is_placeholder",
    "is_quantity",
    "is_random_key",
    "is_released",
    "is_wrapper",
    "join",
    "key_step",
    "kind_name",
    "labels",
    "layer_settings",
    "match_path",
    "meaning_of",
    "nearest",
    "node_data",
    "owned",
    "pack",
    "packed_names",
    "paths",
    "picked_positions",
    "picked_shape",
    "plain_numpy",
    "printable",
    "quoted",
    "record_class",
    "register_stored",
    "registered_classes",
    "release",
    "replace",
    "same_static",
    "select",
    "short_repr",
    "slots_of",
    "stack",
    "stored_class",
    "stored_classes",
    "sum_leaves",
    "unstack",
    "walk",
    "why_a_leaf",
]
