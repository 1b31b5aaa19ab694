import re
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import leafwise as lw


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        script = Path(__file__).parents[1] / "examples" / f"{name}.py"
        names = runpy.run_path(str(script), run_name="__main__")
        assert plt.imread(f"output/{name}.png").std() > 0
        return names

    with jax.enable_x64(False):  # as in a new process
        yield run
    plt.close("all")


@pytest.mark.slow
def test_the_demo_reproduces_the_reference_fits(run, capsys):
    names = run("co2")
    naive, result = names["naive"], names["result"]
    values = [258.93177, 78.78020, 59.73736, 0.99958286, 2.622512, -0.416886, -1.028095, 0.640281]
    errors = [0.94034, 0.95945, 0.69591, 1.0190e-4, 0.025926, 0.025918, 0.025860, 0.025854]
    assert (naive.dof, naive.cost) == (2225 - 8, pytest.approx(1652.208514, abs=1e-6))
    np.testing.assert_allclose(np.hstack(list(naive.values.values())), values, rtol=2e-6)
    np.testing.assert_allclose(np.hstack(list(naive.errors.values())), errors, rtol=1e-4)
    assert "correlated along x" in str(naive)

    tau = result.values["trend.tau"], result.errors["trend.tau"]
    assert tau == pytest.approx((59.0, 6.5), abs=0.05)
    assert result.values["noise.red"] == pytest.approx(0.89, abs=0.01)
    assert result.values["noise.length"] == pytest.approx(1.15, abs=0.01)
    assert result.values["noise.white"] == pytest.approx(0.2823, abs=0.0005)
    assert re.search(r"trend.tau +59.7\d+ ± 0.69\d+ +5[89]\.\d+ ± 6\.", capsys.readouterr().out)
    assert not lw.diff(lw.load("output/co2.safetensors").model, result.model)


@pytest.mark.slow
def test_the_cube_finds_its_sky_and_wind_and_recovers_its_velocities(run):
    names = run("emission_cube")
    components = names["components"]
    assert np.mean(components[:10] == 0) > 0.98
    assert (components[45:55, 45:55] == 2).all()
    assert np.mean(names["misses"] < 1) == pytest.approx(0.6827, abs=0.03)
    saved = lw.load("output/emission_cube.safetensors")["fits"][2]
    assert str(saved[50, 50]) == str(names["results"][2][50, 50])


def test_the_shared_rates_are_the_true_ones(run):
    names = run("shared_rates")
    result = names["together"]
    assert (np.abs(result.values["rates"] - names["RATES"]) < 3 * result.errors["rates"]).all()
    assert names["gain"].min() > 0.8 * names["ROWS"] ** 0.5


@pytest.mark.slow
def test_the_potency_ratio_holds_the_true_one(run, capsys):
    run("potency")
    printed = capsys.readouterr().out
    lower, upper = map(float, printed.split()[-2:])
    assert 2.4 < lower < 3 < upper < 3.8
    assert re.search(r"ed50 lower.*\nagent *\nBentazone .*\nGlyphosate ", printed)


@pytest.mark.slow
def test_the_lifetime_map_is_within_its_errors(run):
    names = run("lifetimes")
    result, name = names["result"], "dye.curve.decay"
    pulls = ((result.values[name] - names["truth"]) / result.errors[name])[names["bright"]]
    assert (pulls.mean(), pulls.std()) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.slow
def test_the_mixtures_profile_and_posterior_agree(run, capsys):
    with jax.enable_x64(True):  # as the script sets it
        assert run("mixture")["result"].success
    intervals = re.findall(r"interval: (\S+) to (\S+)", capsys.readouterr().out)
    np.testing.assert_allclose(*np.array(intervals, float), atol=0.02)
