"""A user's program, which `make lint` checks with mypy and pyright.

Both report an ignore that is not needed, so each one here asserts that its mistake is caught.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import assert_type

import jax
import jax.numpy as jnp

import leafwise as lw


@lw.model
class Line:
    height: float
    label: str = lw.static(default="")

    @lw.derived
    def doubled(self) -> float:
        return 2 * self.height


def residuals(line: Line, y: jax.Array) -> jax.Array:
    return y - line.height


def use() -> None:
    params = lw.Parameterization(Line(1.0), {"height": lw.Bounds(0)})
    result = lw.fit(residuals, Line(1.0), params, args=(jnp.ones(3),))
    assert_type(result, lw.FitResult[Line])
    assert_type(result.model.doubled, float)
    ends: tuple[float, float] = result.profile("height")  # a batch gives arrays
    assert_type(params.from_vector(result.model, params.to_vector(result.model)), Line)
    assert_type(lw.replace(result.model, {"height": 2.0}), Line)
    print(float(result.errors["height"]), result.covariance.shape, ends)
    Line("tall")  # type: ignore[arg-type]
    result.model.height = 2.0  # type: ignore[misc]
