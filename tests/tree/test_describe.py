import re

import jax
import jax.numpy as jnp
import numpy as np
import unxt
from random_trees import Foreign, Mutable

import leafwise as lw


def rows(tree):
    lines = str(lw.describe(tree)).splitlines()
    return [re.split(r"\s{2,}", line.strip()) for line in lines[2:]]


def test_every_attribute_is_listed_with_its_role():
    assert rows({"m": Mutable(jnp.zeros((2, 3), "f4"), np.zeros(200)), "z": Foreign(1.5)}) == [
        ["m.left", "traced", "(2, 3)", "float32", "cpu:0", "24"],
        ["m.right", "traced", "(200,)", "float64", "host", "1,600"],
        ["m.mode", "static", "str", "'a'"],
        ["m._cache", "ignored", "dict"],
        ["z.inner", "traced", "float", "1.5"],
        ["z.label", "static", "str", "'a'"],
        ["3 leaves, 1,624 bytes"],
    ]


def test_shardings_units_and_keys_are_shown():
    mesh = jax.make_mesh((4,), ("i",))
    split = jax.device_put(np.zeros(8, "f4"), jax.NamedSharding(mesh, jax.P("i")))
    found = rows([split, unxt.Quantity(jnp.ones(1), "km"), jax.random.key(0)])
    assert found[0][4] == "cpu:0,1,2,3 split ('i',)"
    assert found[1][-1] == "in km"
    assert found[2][3:] == ["key<fry>", "cpu:0", "8"]


def test_no_data_is_read():
    gone = jnp.zeros(3)
    gone.delete()
    seen = []
    jax.eval_shape(lambda x: seen.extend(rows([x, gone])), jax.ShapeDtypeStruct((10**9,), "f4"))
    assert seen[0][4:] == ["abstract", "4,000,000,000"]
    assert seen[1][4:] == ["released"]


def test_an_empty_tree_says_so():
    assert str(lw.describe(None)) == "0 leaves, 0 bytes"


def test_users_text_stays_text():
    table = lw.describe({"<b>\x1b[31m": Mutable(1.0, 2.0, "[red]<script>")})
    assert "<script>" not in table._repr_html_()
    assert "[red]&lt;script&gt;" in table._repr_html_()
    assert "[red]<script>" in str(table)
    assert "\x1b" not in str(table)
