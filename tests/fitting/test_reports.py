import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import unxt as u
from curves import FIELDS, X, fit_peak, noisy, vector
from rich.console import Console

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
        (-0.001, 0.5, "0.00 ± 0.50"),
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
    np.testing.assert_allclose(np.interp(result.profile("width"), values, rises), 1, atol=0.01)
    plt.close(figure)
