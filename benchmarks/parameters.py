"""Gradients through many scalar leaves, against ravel_pytree with a bijector for each leaf."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import duration, once, race, report
from jax.flatten_util import ravel_pytree

import leafwise as lw

jax.config.update("jax_enable_x64", True)

BIJECTORS = lw.Identity(), lw.Exp(), lw.Softplus(), lw.Sigmoid(0, 2)


def loss(model):
    return jnp.sum((jnp.stack(jax.tree.leaves(model)) - 1) ** 2)


def gathered(count):
    model = {f"p{i:05}": 0.5 for i in range(count)}
    params = lw.Parameterization(model, {name: BIJECTORS[i % 4] for i, name in enumerate(model)})

    def total(vec):
        return loss(params.from_vector(model, vec)) - params.log_det_jacobian(vec)

    return jax.jit(jax.value_and_grad(total))


def leaf_by_leaf(count):
    _, unravel = ravel_pytree({f"p{i:05}": np.float64(0.5) for i in range(count)})

    def total(vec):
        pairs = [(BIJECTORS[i % 4], x) for i, x in enumerate(unravel(vec).values())]
        log_det = sum(bijector.forward_log_det_jacobian(x) for bijector, x in pairs)
        return loss([bijector.forward(x) for bijector, x in pairs]) - log_det

    return jax.jit(jax.value_and_grad(total))


def first_call(build, count):
    function, vec = build(count), jnp.linspace(-1, 1, count)
    seconds, answer = once(lambda: function(vec))
    return seconds, answer, lambda: function(vec)


if __name__ == "__main__":
    first_call(gathered, 8)
    small, _, warm_small = first_call(gathered, 100)
    ours, answer, warm_ours = first_call(gathered, 1000)
    theirs, expected, warm_theirs = first_call(leaf_by_leaf, 1000)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-10), answer, expected)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("1,000 leaves, first call", measured, theirs / ours, at_least=15)
    measured = f"{duration(ours)} against {duration(small)}"
    report("first call, 1,000 leaves over 100", measured, ours / small, at_most=15)
    small, ours, theirs = race(warm_small, warm_ours, warm_theirs, calls=200)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("1,000 leaves, warm call", measured, theirs / ours, at_least=2)
    measured = f"{duration(ours)} against {duration(small)}"
    report("warm call, 1,000 leaves over 100", measured, ours / small, at_most=15)
