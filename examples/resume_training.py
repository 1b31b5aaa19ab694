"""Stop training halfway, resume from a checkpoint, and end with exactly the same bits.

Usage: python examples/resume_training.py [FOLDER]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import leafwise as lw

STEPS = 400


@lw.model(name="examples.Oscillator")
class Oscillator:
    amplitude: jax.Array
    frequency: jax.Array
    decay: jax.Array

    def __call__(self, t):
        return self.amplitude * jnp.exp(-self.decay * t) * jnp.cos(self.frequency * t)


TRUTH = Oscillator(2.0, 3.0, 0.5)
optimiser = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))


def start():
    """All that training depends on: the model, the optimiser's state, the key and the step."""
    model = lw.as_arrays(Oscillator(1.0, 2.5, 0.1))
    return {"model": model, "optimiser": optimiser.init(model), "key": jax.random.key(0), "step": 0}


@jax.jit
def update(model, optimiser_state, key):
    key, for_times, for_noise = jax.random.split(key, 3)
    t = jax.random.uniform(for_times, (64,), maxval=4.0)
    y = TRUTH(t) + 0.05 * jax.random.normal(for_noise, t.shape)
    gradient = jax.grad(lambda model: jnp.mean((model(t) - y) ** 2))(model)
    changes, optimiser_state = optimiser.update(gradient, optimiser_state)
    return optax.apply_updates(model, changes), optimiser_state, key


def train(path, until):
    """Train from the checkpoint at `path`, if there is one, saving every 50 steps."""
    # Optax's state is made of named tuples, which need `like`.
    state = lw.load(path, like=start()) if path.exists() else start()
    print(f"{path.name}: from step {state['step']} to {until}")
    for step in range(state["step"] + 1, until + 1):
        model, optimiser_state, key = update(state["model"], state["optimiser"], state["key"])
        state = {"model": model, "optimiser": optimiser_state, "key": key, "step": step}
        if step % 50 == 0:
            lw.save(path, state, metadata={"step": step})
    return state


def main(folder):
    straight, resumed = folder / "straight.safetensors", folder / "resumed.safetensors"
    for path in (straight, resumed):
        path.unlink(missing_ok=True)

    expected = train(straight, STEPS)
    train(resumed, 230)  # as if the job had been killed there
    found = train(resumed, STEPS)

    for name in lw.paths(TRUTH):
        print(f"{name}: {lw.get(found['model'], name):.2f} (truth {lw.get(TRUTH, name)})")
    print("differences from the uninterrupted run:", lw.diff(expected, found))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output"))
