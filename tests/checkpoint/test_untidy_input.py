"""Values and paths as they come out of other code."""

import astropy.units as u
import jax
import numpy as np
import pytest
import unxt

import leafwise as lw


def test_values_that_passed_through_jax_are_stored(tmp_path):
    tree = {"array": np.ones(2, "float32"), "float": 2.0, "int": 3, "complex": 1j}
    passed = jax.lax.stop_gradient(tree)
    lw.save(tmp_path / "a", passed, metadata={"loss": passed["float"]})
    for like in (None, passed):
        loaded = lw.load(tmp_path / "a", like)
        assert all(np.array_equal(loaded[key], tree[key]) for key in tree)
    assert lw.read_metadata(tmp_path / "a") == {"loss": 2.0}


def test_a_path_through_a_missing_folder_is_read_where_it_was_written(tmp_path):
    base = tmp_path / "missing" / ".."
    lw.save(base / "a", 1.0)
    assert lw.load(base / "a") == 1.0
    lw.CheckpointSeries(base / "run").save(5, 1.0)
    assert lw.CheckpointSeries(base / "run").load() == (5, 1.0)


@pytest.mark.parametrize("q", [5.0 * u.s, unxt.Quantity(5.0, "s")])
def test_a_quantity_in_metadata_is_called_one(tmp_path, q):
    with pytest.raises(lw.LeafwiseError, match=r"'metadata.t' is a quantity"):
        lw.save(tmp_path / "a", 1.0, metadata={"t": q})
    lw.save(tmp_path / "a", 1.0, metadata={"t": (q.value, q.unit)})
    assert lw.read_metadata(tmp_path / "a") == {"t": (5.0, u.s)}
