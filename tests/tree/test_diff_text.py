"""A printed difference shows what differs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw


@lw.model
class Labelled:
    label: object = lw.static()


@given(row=st.integers(0, 39), column=st.integers(0, 49), on_device=st.booleans())
def test_the_changed_entry_of_a_long_array_is_named_by_a_path_that_reads_it(row, column, on_device):
    before = {"mass": (jnp if on_device else np).ones((40, 50))}
    after = lw.replace(before, {f"mass[{row}, {column}]": 7.0})
    (text,) = map(str, lw.diff(before, after))
    assert "1.0 -> 7.0" in text
    assert "1 of 2,000" in text
    assert lw.get(after, text.partition(" at ")[2].partition(" (")[0]) == 7


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (jnp.array(1.0), jnp.array(1.0 + 2e-16)),
        (np.float32([1]), np.nextafter(np.float32([1]), np.float32(2))),
        (np.r_[np.nan, np.zeros(99)], np.r_[np.nan, np.zeros(98), 1e-300]),
        (jax.random.key(0), jax.random.key(1)),
        ("a" * 200 + "b" + "a" * 200, "a" * 401),
        (Labelled(tuple(range(50))), Labelled((*range(49), 0))),
        (Labelled(lambda: 1), Labelled(lambda: 2)),
    ],
    ids=["scalar", "last bit", "nan", "key", "string", "tuple", "function"],
)
def test_the_two_sides_never_print_alike(left, right):
    (difference,) = lw.diff(left, right)
    shown = str(difference).partition(f"{difference.kind} ")[2].partition(" at [")[0]
    before, after = shown.split(" -> ")
    assert before != after
