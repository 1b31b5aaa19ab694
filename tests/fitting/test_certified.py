import nist
import pytest

import leafwise as lw


@pytest.mark.parametrize("name", nist.cases())
def test_default_settings_reach_the_certified_digits(name):
    problem = nist.read(name)
    for start in problem.starts:
        result = lw.fit(problem.residuals, start, args=problem.args)
        assert result.success
        assert nist.digits(result.values[""], problem.values) >= 6
        if name != "Lanczos1":  # its residuals are at the level of rounding
            assert nist.digits(result.errors[""], problem.errors) >= 4


@pytest.mark.parametrize("name", nist.cases("Hahn1", "Lanczos2", "MGH10"))
def test_a_batch_solves_ill_conditioned_problems(name):
    problem = nist.read(name)
    batch = lw.fit(problem.residuals, problem.starts, args=problem.args, in_axes=(0, None, None))
    assert batch.success.all()
    assert (abs(batch.values[""] - problem.values) < 1e-3 * problem.errors).all()
    assert nist.digits(batch.errors[""], problem.errors) >= 4
