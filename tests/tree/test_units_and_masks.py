"""Units and masks count when trees are compared, changed, summed and stacked."""

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import pytest
import unxt
from astropy.table import Column, MaskedColumn

import leafwise as lw


@pytest.mark.parametrize("make", [u.Quantity, lambda v, unit: Column(v, unit=unit)])
def test_diff_compares_astropy_units(make):
    (found,) = lw.diff({"x": make([1.0], "km")}, {"x": make([1.0], "m")})
    assert (found.path, found.kind, found.left, found.right) == ("x.unit", "static", u.km, u.m)
    assert lw.diff(make([1.0], "km"), np.ones(1))
    assert not lw.diff(make([1.0], "km"), make([1.0], "km"))
    assert not lw.diff(make([1.0], ""), np.ones(1))


def test_replace_converts_a_whole_astropy_value():
    tree = {"r": unxt.Quantity(1.0, "km")}
    new = lw.replace(tree, {"r": 500 * u.m})["r"]
    assert (new.value, new.unit) == (0.5, u.km)
    for wrong in (5 * u.s, pint.Quantity(5.0, "m")):
        with pytest.raises(lw.LeafwiseError, match="The new value of 'r'"):
            lw.replace(tree, {"r": wrong})


@pytest.mark.parametrize("new", [500 * u.m, unxt.Quantity(500.0, "m"), 0.5])
@pytest.mark.parametrize("old", [[1.0, 2.0] * u.km, Column([1.0, 2.0], unit="km")])
def test_replace_sets_entries_of_an_astropy_leaf_in_its_unit(old, new):
    changed = lw.replace({"r": old}, {"r[0]": new})["r"]
    assert changed.unit == u.km
    np.testing.assert_allclose(changed.value, [0.5, 2.0])
    assert old.value[0] == 1


@pytest.mark.parametrize("xp", [np, jnp])
def test_replace_makes_masked_entries_nan(xp):
    changed = lw.replace(xp.zeros(3), {"[1:]": np.ma.array([1.0, 2.0], mask=[0, 1])})
    np.testing.assert_array_equal(changed, [0, 1, np.nan])


@pytest.mark.parametrize("make", [np.ma.array, MaskedColumn])
@pytest.mark.parametrize("mask", [np.ma.nomask, [0, 1, 0]])
def test_replace_keeps_a_mask_in_a_masked_leaf(make, mask):
    old = make([7, 8, 9], mask=mask)
    changed = lw.replace(old, {"[1:]": np.ma.array([1, 2], mask=[0, 1])})
    assert changed.tolist() == [7, 1, None]
    assert old.tolist()[2] == 9


@pytest.mark.parametrize("other", [unxt.Quantity(1.0, "m"), 1.0])
def test_sum_leaves_refuses_mixed_units(other):
    tree = {"a": unxt.Quantity(1.0, "km"), "b": other}
    with pytest.raises(lw.LeafwiseError, match=r"'b' is .*, but 'a' is in km"):
        lw.sum_leaves(tree)
    assert lw.sum_leaves(jax.tree.leaves(tree)) == 2
    assert lw.sum_leaves([tree["a"], tree["a"]]) == 2
    assert lw.sum_leaves([unxt.Quantity(1.0, ""), 1.0]) == 2


@pytest.mark.parametrize(
    ("members", "fix"),
    [
        ([pd.Series([1.0]), pd.Series([2.0])], "to_numpy"),
        ([pint.Quantity(1.0, "m"), pint.Quantity(2.0, "m")], "m_as"),
        ([unxt.Quantity(1.0, "m"), unxt.Quantity(1.0, "km")], "to one unit"),
    ],
)
def test_stack_says_how_to_convert(members, fix):
    with pytest.raises(lw.LeafwiseError, match=fix):
        lw.stack(members)
