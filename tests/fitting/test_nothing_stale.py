"""A fit after any change equals the same fit with every cache emptied."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from caches import empty_caches
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw

X = np.linspace(0, 1, 6, dtype=np.float32)


def with_slope(primal, slope):
    f = jax.custom_jvp(lambda x: primal(x))
    f.defjvp(lambda p, t: (f(*p), slope(*p) * t[0]))
    return f


SHARED = {"floor": 0.0}


class Above(lw.AbstractBijector):
    """Equal to every other of its class, whatever the floor is."""

    def forward(self, x):
        return SHARED["floor"] + jnp.exp(x)

    def inverse(self, y):
        return jnp.log(y - SHARED["floor"])

    def forward_log_det_jacobian(self, x):
        return x


@dataclasses.dataclass
class Study:
    """A fit whose parts a notebook could change between two runs."""

    gain: float = 1.0
    floor: float = 0.0
    slope: float = 1.0
    curvature: float = 0.0
    partitionable: bool = True
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(6))
    tied: float = 1.0

    def residuals(self, model):
        slope = with_slope(lambda a: self.slope + 0 * a, lambda a: self.curvature + 0 * a)
        level = with_slope(lambda a: a, slope)(model["a"])
        noise = jax.random.normal(jax.random.key(0), (6,), jnp.float32)
        return self.gain * level + model["b"] * X - self.counts - noise

    def cost(self, model):
        return jnp.sum(self.residuals(model) ** 2) + self.penalty(model["a"])

    def penalty(self, a):
        return with_slope(jnp.square, with_slope(lambda a: 2 * a, lambda a: 2 + self.curvature))(a)

    def run(self, how):
        SHARED["floor"] = self.floor
        model = {"a": 9.0, "b": 1.0}
        tied = {"b": lw.Tie("a", scale=self.tied)}
        params = lw.Parameterization(model, {"a": Above()}, tied=tied)
        solve, function = (lw.fit, self.residuals) if how == "fit" else (lw.minimize, self.cost)
        with jax.threefry_partitionable(self.partitionable):
            result = solve(function, model, params)
        return np.array([result.model["a"], result.errors["a"], result.cost, result.steps])

    def change(self, name):
        if name == "counts":
            self.counts += 2
        else:
            setattr(self, name, CHANGES[name])


CHANGES = {
    "gain": 2.0,
    "floor": 5.0,
    "slope": 1.25,
    "curvature": 0.5,
    "partitionable": False,
    "counts": None,
    "tied": 0.5,
}
pytestmark = pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")


@pytest.mark.slow
@settings(max_examples=3)
@given(
    how=st.sampled_from(["fit", "minimize"]),
    changes=st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=2, unique=True),
)
def test_a_fit_after_any_changes_equals_a_first_fit(how, changes):
    study = Study()
    study.run(how)
    for name in changes:
        study.change(name)
    warm = study.run(how)
    empty_caches()
    np.testing.assert_array_equal(warm, study.run(how))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_each_change_alone_changes_the_fit(name):
    study = Study()
    before = study.run("minimize")
    study.change(name)
    assert not np.array_equal(before, study.run("minimize"), equal_nan=True)


def test_a_bijector_that_reads_a_variable_keeps_the_fit_in_its_new_domain():
    study = Study()
    assert study.run("fit")[0] < 4
    study.floor = 5.0
    assert study.run("fit")[0] == pytest.approx(5, abs=1e-3)


def test_an_unchanged_fit_is_not_compiled_again(monkeypatch):
    study = Study()
    before = study.run("minimize")
    compiled = []
    compile_ = jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *a, **k: compiled.append(a) or compile_(*a, **k)
    )
    np.testing.assert_array_equal(study.run("minimize"), before)
    assert not compiled
    study.curvature = 0.125
    study.run("minimize")
    assert compiled


def test_a_corrected_second_derivative_gives_the_right_error():
    def parabola(curvature):
        slope = with_slope(lambda m: 2 * (m - 3), lambda m: curvature)
        return with_slope(lambda m: (m - 3) ** 2, slope)

    assert lw.minimize(parabola(4.0), 1.0).errors[""] == pytest.approx(4**-0.5)
    assert lw.minimize(parabola(2.0), 1.0).errors[""] == pytest.approx(2**-0.5)


@pytest.mark.parametrize(("dtype", "x64"), [("int64", False), ("int32", False), ("int64", True)])
def test_an_array_changed_in_place_is_seen_though_a_jitted_function_holds_it(dtype, x64):
    counts = np.full(8, 10, dtype)
    with jax.enable_x64(x64):
        predict = jax.jit(lambda m: m - counts)
        predict(1.0)
        assert lw.fit(lambda m: m - counts, 1.0).model == pytest.approx(10)
        counts[:] = 20
        assert lw.fit(lambda m: m - counts, 1.0).model == pytest.approx(20)
