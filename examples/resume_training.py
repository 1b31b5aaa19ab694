"""Training that can be killed at any moment, started again, and end with the same bits.

Usage: python examples/resume_training.py [FOLDER]
"""

import sys

import jax
import jax.numpy as jnp
import optax

import leafwise as lw


@lw.model(name="examples.Oscillator")
class Oscillator:
    amplitude: jax.Array
    frequency: jax.Array
    decay: jax.Array
    offset: jax.Array

    def __call__(self, t):
        wave = jnp.exp(-self.decay * t) * jnp.cos(self.frequency * t)
        return self.offset + self.amplitude * wave


TRUTH = Oscillator(2.0, 3.0, 0.5, 1.0)
START = lw.as_arrays(Oscillator(1.0, 2.5, 0.2, 1.0))
# The offset is frozen, and the decay stays positive.
FREE = lw.Parameterization(START, {"amplitude": None, "frequency": None, "decay": lw.Exp()})


def loss(model, step):
    """On a batch that depends only on the step, so that a restart draws the same one."""
    for_times, for_noise = jax.random.split(jax.random.key(step))
    t = jax.random.uniform(for_times, (256,), maxval=4.0)
    y = TRUTH(t) + 0.05 * jax.random.normal(for_noise, t.shape)
    return jnp.mean((model(t) - y) ** 2)


def train(folder, steps=150):
    rates = {"slow": optax.adam(0.02), "fast": optax.adam(0.05)}
    optimiser = optax.multi_transform(rates, lambda u: lw.labels(u, {"frequency": "slow"}, "fast"))
    gradient = jax.jit(jax.grad(lambda u, step: loss(FREE.constrain(START, u), step)))
    series, fresh = lw.CheckpointSeries(folder), (u := FREE.unconstrain(START), optimiser.init(u))
    done, (u, state) = series.load(like=fresh) if series.steps else (0, fresh)
    for step in range(done + 1, steps + 1):
        changes, state = optimiser.update(gradient(u, step), state)
        u = optax.apply_updates(u, changes)
        series.save(step, (u, state))
    return FREE.constrain(START, u)


if __name__ == "__main__":
    print(train(sys.argv[1] if len(sys.argv) > 1 else "output/oscillator"))
