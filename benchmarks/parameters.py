"""The cost of a Parameterization: gradients through many scalar leaves, and a large selection."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import duration, once, race, report

import leafwise as lw

jax.config.update("jax_enable_x64", True)

FIELDS = {"area": lw.Exp(), "center": lw.Identity(), "share": lw.Sigmoid(0, 1), "width": lw.Exp()}
X = np.linspace(-1, 1, 200)


def loss(peaks):
    area, center, share, width = (jnp.stack([p[name] for p in peaks])[:, None] for name in FIELDS)
    z = ((X - center) / width) ** 2
    curve = jnp.sum(area * (share / (1 + z) + (1 - share) * jnp.exp(-z)), axis=0)
    return jnp.mean((curve - 1) ** 2)


def with_leafwise(count):
    model = [dict.fromkeys(FIELDS, 0.5) for _ in range(count)]
    params = lw.Parameterization(model, {f"[*].{name}": b for name, b in FIELDS.items()})
    return lambda vec: loss(params.from_vector(model, vec))


def by_hand(_):
    """Each field transformed as one array, and split among the components."""

    def total(vec):
        step = len(FIELDS)
        columns = [b.forward(vec[i::step]) for i, b in enumerate(FIELDS.values())]
        rows = zip(*map(jnp.unstack, columns), strict=True)
        return loss([dict(zip(FIELDS, row, strict=True)) for row in rows])

    return total


def first_call(build, count):
    function = jax.jit(jax.value_and_grad(build(count)))
    vec = jnp.linspace(-1, 1, count * len(FIELDS))
    seconds, answer = once(lambda: function(vec))
    return seconds, answer, lambda: function(vec)


def many_components():
    for build in (with_leafwise, by_hand):
        first_call(build, 20)
    runs = [[first_call(build, 250) for build in (with_leafwise, by_hand)] for _ in range(3)]
    (_, answer, warm_ours), (_, expected, warm_theirs) = runs[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), answer, expected)
    ours, theirs = np.median([[seconds for seconds, _, _ in run] for run in runs], axis=0)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report(
        "250 peaks of 4 fields, first gradient, over by hand", measured, ours / theirs, at_most=1.3
    )
    ours, theirs = race(warm_ours, warm_theirs, calls=20)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("the same, warm", measured, ours / theirs, at_most=1.3)


def large_selection():
    model = {"weight": jnp.ones((3000, 3000), jnp.float32)}
    size = model["weight"].nbytes

    def select():
        return lw.Parameterization(model, fixed="weight[0]")

    def mask_by_hand():
        mask = np.ones(model["weight"].shape, bool)
        mask[0] = False
        return mask

    params = select()
    np.testing.assert_array_equal(params.free_spec["weight"], mask_by_hand())
    ours, theirs = race(select, mask_by_hand)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("36 MB with a row frozen, select, over a NumPy mask", measured, ours / theirs)
    report("the same, over a tenth of a second", duration(ours), ours / 0.1, at_most=1)
    tracemalloc.start()
    text = json.dumps(select().to_dict())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    report("peak memory, over the model", f"{peak / 1e6:.0f} MB", peak / size, at_most=2)
    assert lw.Parameterization.from_dict(model, json.loads(text)) == params
    with tempfile.TemporaryDirectory() as folder:
        lw.save(path := Path(folder, "selection"), params)
        assert lw.load(path) == params
        for name, stored in (("to_dict", len(text)), ("save", path.stat().st_size)):
            report(f"kB stored by {name}", f"{stored} bytes", stored / 1000, at_most=4)


if __name__ == "__main__":
    many_components()
    large_selection()
