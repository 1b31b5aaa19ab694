import io
import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import unxt as u
from curves import FIELDS, START, X, fit_peak, noisy, peak_residuals, vector
from rich.console import Console
from scipy import stats

import leafwise as lw

Y = noisy()


def measured(value, error):
    return lw.fit(
        lambda m, v, e: (m["a"] - v) / e, {"a": value}, args=(value, error), scale_errors=False
    )


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (258.93177, 0.94034, "258.93 ± 0.94"),
        (0.99958286, 1.019e-4, "0.99958 ± 0.00010"),
        (12.3456, 0.0996, "12.35 ± 0.10"),
        (6181.3, 233.0, "6180 ± 230"),
        (0.12, 0.5, "0.12 ± 0.50"),
        (-0.0734, 0.5, "-0.073 ± 0.50"),
        (3.14159e-17, 2e-19, "3.142e-17 ± 2.0e-19"),
    ],
)
def test_values_are_rounded_to_their_errors(value, error, shown):
    assert " ".join(str(measured(value, error)).split()).endswith(f"a {shown}")


def test_warnings_come_first():
    lines = str(fit_peak(Y, {"**": None, "floor": lw.Bounds(upper=0.45)})).splitlines()
    assert lines[0].startswith("Warning: On a bound, with no symmetric error: 'floor'")


def test_labels_stay_text_everywhere():
    label = "<b>&[red]$x^$\x1b[2J"
    result = lw.fit(lambda m: m[label] - Y, {label: 0.0})
    console = Console(file=io.StringIO(), width=200)
    console.print(result)
    for text in (str(result), console.file.getvalue()):
        assert "<b>&[red]$x^$" in text
        assert "\x1b" not in text
    assert "&lt;b&gt;&amp;[red]" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    for ax in (result.plot_correlation(), result.plot_profile(result.names[0])):
        ax.figure.canvas.draw()  # raises if the label is read as mathematics
        plt.close(ax.figure)


def test_units_are_kept_shown_and_propagated():
    times, distances = u.Quantity(X, "s"), u.Quantity(2000 * X + Y, "m")
    result = lw.fit(
        lambda m, t, d: (m["speed"] * t - d).uconvert("m"),
        {"speed": u.Quantity(1.0, "km/s")},
        {"speed": lw.Bounds(u.Quantity(500.0, "m/s"))},
        args=(times, distances),
    )
    assert result.model["speed"].ustrip("m/s") == pytest.approx(2000 + X @ Y / (X @ X))
    assert "km / s" in str(result)
    assert result.to_pandas().loc["speed", "unit"] == "km / s"
    _, error = result.propagate(lambda m: m["speed"].uconvert("m/s"))
    assert error.ustrip("km/s") == pytest.approx(result.errors["speed"])


def test_a_data_frame_has_a_row_for_each_entry():
    result = fit_peak(Y)
    frame = result.to_pandas()
    assert tuple(frame.index) == FIELDS
    np.testing.assert_array_equal(frame["error"], vector(result.errors))


def test_plots_draw_on_the_axes_they_are_given():
    result = fit_peak(Y)
    figure, (left, right) = plt.subplots(1, 2)
    assert (result.plot_correlation(left), result.plot_profile("width", ax=right)) == (left, right)
    np.testing.assert_array_equal(left.images[0].get_array(), result.correlation)
    values, rises = right.lines[0].get_data()
    np.testing.assert_allclose(
        np.interp(result.profile("width"), values, rises),
        stats.f.ppf(0.6827, 1, result.dof),
        atol=0.01,
    )
    plt.close(figure)


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (24005.0, 4.5e6, "24005 ± 4.5e+06"),
        (-0.001, 0.5, "-0.001 ± 0.50"),
        (37.2, 900.0, "37.2 ± 900"),
    ],
)
def test_a_value_outlives_an_error_that_dwarfs_it(value, error, shown):
    result = measured(value, error)
    assert f"a {shown} poorly determined" in " ".join(str(result).split())
    for text in (str(result), result._repr_html_()):
        assert "the value means nothing" in text
    assert "means nothing" not in str(measured(value, abs(value)))


def test_a_batch_says_when_most_of_its_values_mean_nothing():
    def report(errors):
        options = {"args": (np.array(errors),), "in_axes": (None, 0), "scale_errors": False}
        return str(lw.fit(lambda m, e: (m["a"] - 24005.0) / e, {"a": 24005.0}, **options))

    assert "'a' in most fits" in report([1e7, 1e7, 1.0])
    assert "24005" in report([1e7, 1e7, 1.0])
    assert "means nothing" not in report([1e7, 1.0, 1.0])


def test_a_long_array_hides_no_other_leaf():
    start = {"amp": np.ones(250), "base": np.ones(20), "pair": np.ones(2), "tau": 1.0}
    result = lw.fit(lambda m: jax.tree.map(lambda x: x - 2, m), start, scale_errors=False)
    names = [line.split()[0] for line in str(result).splitlines()[3:]]
    assert names[:4] == ["pair[0]", "pair[1]", "tau", "amp[0]"]
    assert names[199:] == ["base[19]", "73"]
    assert len(result.to_pandas()) == 273
    with pytest.warns(lw.LeafwiseWarning, match=r"'tau', 'base\[0\]'.* and 15 more undet"):
        lw.fit(lambda m: m["amp"] - 2, start, scale_errors=False)


def test_what_was_held_is_in_the_result_and_its_reports():
    start = {
        "<gain>": u.Quantity(2.0, "km"),
        "grid": jnp.zeros(50),
        "key": jax.random.key(0),
        "label": "x",
        "n": 3,
        "p": np.array([1.0, 7.5]),
        "twin": 0.0,
    }
    params = lw.Parameterization(start, "p[0]", tied={"twin": "p[0]"})
    result = lw.fit(lambda m: m["p"][0] - Y, start, params)
    for found in (result, pickle.loads(pickle.dumps(result))):
        assert list(found.fixed) == ["['<gain>']", "grid", "n"]
        assert (found.fixed["['<gain>']"], found.fixed["n"]) == (2, 3)
    assert "Held fixed: ['<gain>'] = 2 km, n = 3, grid of shape (50,), p[1] = 7.5." in str(result)
    assert "&lt;gain&gt;&#x27;] = 2 km, n = 3" in result._repr_html_()
    with pytest.raises(ValueError, match="read-only"):
        result.fixed["n"][...] = 4
    start["grid"].delete()
    assert "grid of shape" in str(result)
    assert fit_peak(Y).fixed == {}
    assert "Held" not in str(fit_peak(Y))


def test_the_list_of_what_was_held_is_brief():
    result = lw.fit(lambda m: m[0] - Y, [1.0] * 100, "[0]")
    assert len(result.fixed) == 99
    assert "[8] = 1 and 91 more." in str(result)


def test_each_fit_of_a_batch_has_its_own_fixed_values():
    start = lw.replace(START, {"floor": np.array([0.4, 0.5, 0.6])})
    axes = lw.replace(jax.tree.map(lambda _: None, START), {"floor": 0})
    batch = lw.fit(
        peak_residuals, start, ["height", "width"], args=(X, Y), in_axes=(axes, None, None)
    )
    np.testing.assert_equal(batch.fixed, {"centre": 0.3, "floor": [0.4, 0.5, 0.6]})
    assert batch[2].fixed == {"centre": 0.3, "floor": 0.6}
    assert "Held fixed: centre = 0.3, floor (each fit's own)." in str(batch)
    assert "Held fixed: centre = 0.3, floor = 0.6." in str(batch[2])
