"""A result as a checkpoint holds it. docs/checkpoint-format.md specifies the state."""

import dataclasses
from typing import Any

import jax
import numpy as np

from leafwise.data import labels_from_state, labels_state
from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference import Estimates
from leafwise.fitting.objectives import LOSSES, LeastSquares, Likelihood
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.results._record import FitRecord, PriorNote
from leafwise.fitting.results._shared import SharedRecord
from leafwise.params import Entries, Reference, Selection, rules_from_state, rules_state
from leafwise.solvers import ABSENT
from leafwise.tree import is_array, is_numeric, plain_numpy, quoted, walk

VERSION = 2
"""Version 2 only adds keys. A key that a file lacks, of whatever version, reads as None."""

MODELS = ("model",)
PATHS = (
    *("with_rows.*", "unread.*", "*.free.*.path", "*.tied.*.path", "priors.*.path"),
    "row_limits.*.path",
    *("params.leaves", "params.ties", "params.ties.*.*.source"),
)
"""Where the state names the model's leaves."""


def to_state(record: FitRecord) -> dict[str, Any]:
    """All that a record is, with the fitted model as an ordinary part that migrations apply to."""
    paths = [slot.path for slot in record.layout.reference.slots]
    selection = record.batch.storable_selection
    is_likelihood = isinstance(record.objective, Likelihood)
    return {
        "model": record.model(record.values),
        "with_rows": [
            path for path, axis in zip(paths, record.axes, strict=True) if axis is not None
        ],
        "objective": None if is_likelihood else dataclasses.asdict(record.objective),  # type: ignore[call-overload]
        "starts": record.starts,
        "evaluator": record.evaluator,
        "doubts": list(record.doubts),
        "unread": list(record.unread),
        "priors": [
            {"path": paths[leaf], "positions": positions, "description": description}
            for leaf, positions, description in record.priors
        ],
        "params": selection and rules_state(selection),
        "history": record.history,
        "row_limits": [
            {"path": paths[leaf], "limits": limits}
            for leaf, limits in record.batch.row_limits.items()
        ],
        "labels": record.batch.labels and labels_state(record.batch.labels),
        "fits": _fits(record, paths),
        "own": _fits(record.own_in_full(), paths) if isinstance(record, SharedRecord) else None,
    }


def _fits(record: FitRecord, paths: list[str]) -> dict[str, Any]:
    free, tied = (
        [{"path": paths[leaf], "positions": at} for leaf, at in groups]
        for groups in (record.layout.free, record.layout.tied)
    )
    return {
        "shape": list(record.shape),
        "free": free,
        "tied": tied,
        "domain": record.layout.domain,
        "noise_dof": record.given_noise_dof,
        **record.estimates._asdict(),
    }


def from_state(state: dict[str, Any]) -> FitRecord:
    """The record whose state this is."""
    root = walk(state["model"])
    nodes, fits, own = root.leaves(), state["fits"], state["own"]
    shape = tuple(map(int, (own or fits)["shape"]))
    leaves = [
        plain_numpy(node.value)
        if is_numeric(node.value) and _is_jax_numbers(node.value)
        else node.value
        for node in nodes
    ]
    numbers = _leaf_numbers(
        [node.path for node in nodes], leaves, [part for part in (fits, own) if part]
    )
    # A mapped leaf that a migration has renamed is still known by its leading axes.
    has_rows = {numbers[path] for path in state["with_rows"] if path in numbers}
    if len(has_rows) < len(state["with_rows"]):
        known = {numbers[group["path"]] for group in fits["free"] + fits["tied"]}
        has_rows |= {
            i for i, x in enumerate(leaves) if i not in known and np.shape(x)[: len(shape)] == shape
        }
    for i in has_rows:
        leaves[i] = leaves[i].reshape(int(np.prod(shape)), *leaves[i].shape[len(shape) :])
    one = [np.zeros(x.shape[1:], x.dtype) if i in has_rows else x for i, x in enumerate(leaves)]
    with jax.enable_x64(True):  # the slots have the dtypes that were stored
        reference = Reference.of(walk(root.rebuild(one)))
    objective = state["objective"]
    if objective and objective["loss"] not in ("linear", *LOSSES):
        raise ValueError(f"its loss is {objective['loss']!r}")
    selection = _selection(state.get("params"), reference, numbers)
    priors = tuple(
        PriorNote(numbers[x["path"]], np.asarray(x["positions"], np.intp), str(x["description"]))
        for x in state.get("priors") or ()
        if x["path"] in numbers  # unless a migration has moved a leaf that a refit held
    )
    history = state.get("history") and {k: np.asarray(x) for k, x in state["history"].items()}

    def parts(part: dict[str, Any], leaves: list[Any], mapped: set[int]) -> dict[str, Any]:
        free, tied = (
            tuple(Entries(numbers[x["path"]], np.asarray(x["positions"])) for x in part[kind])
            for kind in ("free", "tied")
        )
        found = Estimates(
            **{
                name: ABSENT if part.get(name) is None else np.asarray(part[name])
                for name in Estimates._fields
            }
        )
        count, rows = sum(x.positions.size for x in free + tied), int(np.prod(part["shape"]))
        if found.values.shape != (rows, count) or any(
            x is not None and len(x) != rows for x in found
        ):
            raise ValueError(
                "its arrays do not have a row for each fit and a column for each entry"
            )
        dof = part.get("noise_dof")
        return {
            "layout": EntryLayout(
                reference, free, tied, np.asarray(part["domain"]), np.arange(count)
            ),
            "leaves": leaves,
            "mapped": frozenset(mapped),
            "estimates": found,
            "shape": tuple(map(int, part["shape"])),
            "objective": LeastSquares(**objective) if objective else Likelihood(),
            "given_noise_dof": None if dof is None else np.asarray(dof, float).reshape(rows),
            "priors": priors,
            "selection": selection,
            "history": history if part is fits else None,
            "starts": int(state["starts"]),
            "evaluator": str(state["evaluator"]),
            "doubts": tuple(map(str, state["doubts"])),
            "unread": tuple(map(str, state["unread"])),
            "is_x64": any(is_array(x) and x.dtype == np.float64 for x in leaves),
        }

    labels = labels_from_state(state["labels"], shape) if state.get("labels") else None
    limits = {
        numbers[x["path"]]: np.asarray(x["limits"])
        for x in state.get("row_limits") or ()
        if x["path"] in numbers
    }
    rows = FitRecord(**parts(own or fits, leaves, has_rows), labels=labels, row_limits=limits)
    return SharedRecord(**parts(fits, one, set()), own=rows) if own else rows


def _selection(
    state: dict[str, Any] | None, reference: Reference, numbers: dict[str, int]
) -> Selection | None:
    """The stored one, unless a migration has reshaped or moved a leaf that it cannot follow."""
    if state is None:
        return None
    sources = {tie["source"] for ties in state["ties"].values() for tie in ties}
    for path, leaf in state["leaves"].items():
        is_idle = leaf.get("free", "free_entries" in leaf) is False
        if is_idle and path not in sources and path not in state["ties"] and path not in numbers:
            continue  # whatever has taken its place is fixed too
        if path not in numbers or list(reference.slots[numbers[path]].shape) != leaf["shape"]:
            return None
    kept = {path: leaf for path, leaf in state["leaves"].items() if path in numbers}
    return rules_from_state(state | {"leaves": kept}, reference, numbers)


def _is_jax_numbers(value: Any) -> bool:
    return isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)


def _leaf_numbers(
    paths: list[str], leaves: list[Any], parts: list[dict[str, Any]]
) -> dict[str, int]:
    """The leaf that each stored path now is. One that has moved is known by its values."""
    numbers = {path: i for i, path in enumerate(paths)}
    for part in parts:
        start = 0
        for group in part["free"] + part["tied"]:
            positions, path = np.asarray(group["positions"]), group["path"]
            values = np.asarray(part["values"])[:, start : (start := start + positions.size)]
            if path in numbers and _holds(leaves[numbers[path]], positions, values):
                continue
            found = [i for i, leaf in enumerate(leaves) if _holds(leaf, positions, values)]
            if len(found) != 1:
                raise _misplaced(path, values)
            numbers[path] = found[0]
    return numbers


def _misplaced(path: str, values: Any) -> LeafwiseValueError:
    may_be_narrowed = values.dtype == np.float64 and not jax.enable_x64.value
    return LeafwiseValueError(
        f"The values fitted for {quoted(path)} are not those of exactly one leaf of the model as "
        "it loads, so their errors cannot be placed.\nIf the field has a new name, pass "
        f"rename={{{path!r}: 'new_name'}}. Otherwise load it with raw=True."
        + " If a migration computes with float64 values, enable x64."
        * may_be_narrowed
    )


def _holds(leaf: Any, positions: Any, values: Any) -> bool:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "fV":
        return False
    if not leaf.size or not len(values):
        return not leaf.size and not len(values)
    if leaf.size % len(values) or leaf.size // len(values) <= positions.max():
        return False
    held = leaf.reshape(len(values), -1)[:, positions]
    return np.array_equal(
        held.astype(float), values.astype(leaf.dtype).astype(float), equal_nan=True
    )
