"""Models made of Equinox's own layers, each with a way to call it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox import nn

X, KEY = jnp.linspace(-1, 1, 12).reshape(3, 4), jax.random.key(9)


def _tied(key):
    pair = nn.Embedding(4, 4, key=key), nn.Linear(4, 4, key=key)
    return nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)


def _stateful(make, axis_name="rows"):
    def call(pair):
        model, state = pair
        return jax.vmap(model, (0, None), (0, None), axis_name=axis_name)(X, state)[0]

    return (lambda key: nn.make_with_state(make)(key)), call


def _sequence(*layers):
    return lambda key: nn.Sequential([nn.Conv1d(3, 3, 1, key=key), *layers])


def _whole(model):
    return model(X, key=KEY)


LAYERS = {
    "dropout": (_sequence(nn.Dropout(0.25)), _whole),
    "inference": (lambda key: nn.inference_mode(_sequence(nn.Dropout(0.25))(key)), lambda m: m(X)),
    "pools": (_sequence(nn.MaxPool1d(2), nn.AvgPool1d(2), nn.Lambda(nn.PReLU())), _whole),
    "lambda": (lambda key: _sequence(nn.Lambda(lambda x: 2 * x))(key), _whole),
    "shared": (_tied, lambda m: m()[1](X[0])),
    "attention": (
        lambda key: nn.MultiheadAttention(2, 4, dropout_p=0.25, key=key),
        lambda m: m(X, X, X, key=KEY),
    ),
    "mlp": (lambda key: nn.MLP(4, 2, 3, 1, key=key), lambda m: m(X[0])),
    "weight_norm": (lambda key: nn.WeightNorm(nn.Linear(4, 2, key=key)), lambda m: m(X[0])),
    "batch_norm": _stateful(
        lambda key: nn.Sequential([nn.Linear(4, 2, key=key), nn.BatchNorm(2, "rows", mode="ema")])
    ),
    "spectral_norm": _stateful(
        lambda key: nn.SpectralNorm(nn.Linear(4, 2, key=key), "weight", key=key)
    ),
}


def built(name, seed):
    return LAYERS[name][0](jax.random.key(seed))


def configuration(model):
    """All that Equinox's own training leaves as it is."""
    return jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array, inverse=True))
