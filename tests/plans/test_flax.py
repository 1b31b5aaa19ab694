import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

# Flax uses JAX's private modules, so a new JAX can leave it unable to import.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def layer(seed=0):
    return nnx.Linear(2, 3, rngs=nnx.Rngs(seed))


def test_variables_add_no_step_to_a_path():
    assert lw.paths(layer()) == ["bias", "kernel"]
    assert lw.replace(layer(), {"bias[1]": 2.0}).bias[...].tolist() == [0, 2, 0]
    assert [(d.path, d.kind) for d in lw.diff(layer(0), layer(1))] == [("kernel", "value")]


def test_modules_share_a_plan_and_pass_an_audit():
    apply, x = lw.compile_tree(lambda module, x: module(x)), jnp.ones(2)
    for module in (layer(0), layer(1), lw.pack(layer(2)).unpack()):
        np.testing.assert_allclose(apply(module, x), module(x), rtol=1e-6)
    assert len(apply.plans) == 1
    assert lw.audit(apply, layer(), x) == []


def test_an_update_to_a_variable_is_a_mutation():
    def shift(module, x):
        module.bias[...] += 1
        return module(x)

    module = layer()
    assert [(f.path, f.kind) for f in lw.audit(shift, module, jnp.ones(2))] == [
        ("module.bias", "mutation")
    ]
    assert module.bias[...].tolist() == [0, 0, 0]
