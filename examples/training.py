"""Train a small network with one compiled step, whose input and output hold all of the state.

Run with `python examples/training.py`. It needs Optax: `pip install 'leafwise[examples]'`.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import leafwise as lw

OPTIMIZER = optax.adam(0.02)


@lw.model
class Layer:
    weights: jax.Array
    bias: jax.Array


@lw.model
class Network:
    layers: list[Layer]
    activation: str = lw.static(default="tanh")

    def __call__(self, x):
        *hidden, last = self.layers
        for layer in hidden:
            x = getattr(jax.nn, self.activation)(x @ layer.weights + layer.bias)
        return x @ last.weights + last.bias


@lw.model
class State:
    network: Network
    optimizer: optax.OptState


@lw.model
class Progress:
    loss: jax.Array
    gradients: Network


def loss(network, x, y):
    return jnp.mean((network(x) - y) ** 2)


# Donating lets each step reuse the last one's memory, and "raise" makes any recompile an error.
@lw.compile_tree(donate_argnames="state", on_recompile="raise")
def step(state, x, y):
    value, gradients = jax.value_and_grad(loss)(state.network, x, y)
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer)
    return State(optax.apply_updates(state.network, updates), optimizer), Progress(value, gradients)


def initial_state(rng, widths=(1, 16, 1)):
    layers = [
        Layer(rng.normal(size=shape).astype(np.float32), np.zeros(shape[1], np.float32))
        for shape in itertools.pairwise(widths)
    ]
    network = lw.as_arrays(Network(layers))
    return State(network, OPTIMIZER.init(network))


def main():
    rng = np.random.default_rng(0)
    state = initial_state(rng)
    for count in range(1001):
        x = rng.uniform(-3, 3, (64, 1)).astype(np.float32)
        state, progress = step(state, x, np.sin(x))
        if count % 250 == 0:
            print(f"step {count:4}: loss {progress.loss:.4f}")
    print("\nThe gradients have the structure of the network:")
    print(lw.describe(progress.gradients))
    print(f"\n{step.plans}")
    return state, progress


if __name__ == "__main__":
    main()
