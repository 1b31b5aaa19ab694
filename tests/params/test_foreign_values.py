"""What a Parameterization says of other libraries' values."""

import astropy.units as u
import pandas as pd
import pint
import pytest

import leafwise as lw


class Point:
    """Has 'int' in its name."""


@pytest.mark.parametrize("vec", [[1.0] * u.m, pint.Quantity([1.0], "m")])
def test_a_vector_with_a_unit_is_refused(vec):
    with pytest.raises(lw.LeafwiseError, match="coordinates have no unit"):
        lw.Parameterization({"a": 1.0}).from_vector({"a": 1.0}, vec)


@pytest.mark.parametrize(
    ("leaf", "fix"),
    [
        (pd.Series([1.0]), "to_numpy"),
        (pint.Quantity(1.0, "m"), "unxt"),
        (Point(), "Leave it out"),
        ([1.0], "leaf -> list"),
    ],
)
def test_the_advice_suits_the_leaf(leaf, fix):
    with pytest.raises(lw.LeafwiseError, match=fix):
        lw.Parameterization({"a": 1.0}).to_vector({"a": leaf})
