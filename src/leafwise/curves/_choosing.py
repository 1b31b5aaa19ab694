"""Which noise model the arguments of `fit_curve` describe."""

from typing import Any

from leafwise.curves._fitted import Combined, Proportional, RedNoise
from leafwise.curves._form import PointForm
from leafwise.curves._noise import (
    ErrorsInX,
    KnownCovariance,
    KnownSigma,
    LogProbNoise,
    Noise,
    Poisson,
)
from leafwise.errors import LeafwiseValueError

_NAMED = Poisson(), Proportional(), Combined(), RedNoise()

NOISES = {
    noise.name: noise
    for noise in (Noise(), KnownSigma(), ErrorsInX(), KnownCovariance(), LogProbNoise(), *_NAMED)
}
"""By the name that a result keeps."""


def check_suits(kind: Noise, form: PointForm) -> None:
    """Refuse noise that has no meaning for several variables, or for complex values."""
    if isinstance(kind, Poisson) and form.is_complex:
        raise LeafwiseValueError(
            "noise='poisson' is for counts, but y is complex.\nPass sigma or covariance, or noise "
            "that is 'proportional', 'combined' or a function."
        )
    if isinstance(kind, RedNoise | ErrorsInX) and not form.is_along_x:
        found = "x is a tuple of variables" if form.is_tuple else "y is complex"
        what, fix = (
            "noise='red' needs real y and one variable in x",
            "Pass covariance for correlated",
        )
        if isinstance(kind, ErrorsInX):
            what, fix = (
                "x_sigma needs real y and one variable in x",
                "Add its effect to sigma for such",
            )
        raise LeafwiseValueError(
            f"{what}, but {found}.\n{fix} errors. Noise that is 'proportional', 'combined' or a "
            "function works here too."
        )


def noise_model(noise: Any, **given: Any) -> Noise:
    """The model for `noise`, with the other arguments that state errors."""
    names = [kind.name for kind in _NAMED]
    if not (noise is None or callable(noise) or (isinstance(noise, str) and noise in names)):
        raise LeafwiseValueError(
            f"noise is {noise!r}.\nChoose one of {', '.join(map(repr, names))}, pass a function "
            "log_prob(y, curve), or leave it out. Known errors go in sigma."
        )
    stated = [name for name, value in given.items() if value is not None]
    match noise, stated:
        case None, []:
            return NOISES["scatter"]
        case None, ["sigma"] | ["covariance"] | ["sigma", "x_sigma"]:
            return NOISES[stated[-1]]
        case _, [] if callable(noise):
            return LogProbNoise(noise)
        case (_, []) | ("proportional" | "combined" | "red", ["sigma"]):
            return NOISES[noise]
        case None, ["x_sigma"]:
            raise LeafwiseValueError(
                "x_sigma needs sigma, since the fit weighs the errors in x against those in y.\n"
                "Pass both."
            )
    said = "noise=log_prob" if callable(noise) else f"noise={noise!r}"
    raise LeafwiseValueError(
        f"{' and '.join([said] * (noise is not None) + stated)} describe the noise in different "
        "ways.\nPass one. Only x_sigma, and noise that is 'proportional', 'combined' or 'red', go "
        "with sigma."
    )
