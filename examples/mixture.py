"""One selection for a maximum-likelihood fit, a profile and a posterior.

The model is a mixture of two Gaussians for the fertility rates of the world's countries in 1970.
The data are the World Bank's, as shipped with statsmodels.
"""

from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import leafwise as lw

jax.config.update("jax_enable_x64", True)  # for the sampler: the fit needs no switch


@lw.model
class Mixture:
    weights: jax.Array
    means: jax.Array
    widths: jax.Array

    def log_pdf(self, x):
        components = jax.scipy.stats.norm.logpdf(x[:, None], self.means, self.widths)
        return jax.scipy.special.logsumexp(components, axis=1, b=self.weights)


def negative_log_likelihood(model, rates):
    return -jnp.sum(model.log_pdf(rates))


def log_posterior(model, rates):
    """Flat priors on weights and means, and a log-normal one on the widths."""
    logs = jnp.log(model.widths)
    return -negative_log_likelihood(model, rates) - jnp.sum(logs + logs**2 / 2)


def sample(params, start, rates, draws=4000):
    density = params.log_density(log_posterior, start, args=(rates,))
    warm_key, key = jax.random.split(jax.random.key(0))
    warmup = blackjax.window_adaptation(blackjax.nuts, density)
    (state, tuned), _ = warmup.run(warm_key, params.to_vector(start), 500)
    nuts = blackjax.nuts(density, **tuned)

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    return params.named(start, jax.lax.scan(step, state, jax.random.split(key, draws))[1])


if __name__ == "__main__":
    rates = fertility.load_pandas().data["1970"].dropna().to_numpy()
    start = Mixture(jnp.array([0.5, 0.5]), jnp.array([2.0, 6.0]), jnp.ones(2))
    params = lw.Parameterization(
        start, {"weights": lw.Simplex(), "means": lw.Ordered(), "widths": lw.Exp()}
    )
    result = lw.minimize(negative_log_likelihood, start, params, args=(rates,))
    print(result)

    weights = sample(params, result.model, rates)["weights"][:, 0]
    credible = np.quantile(weights, [0.1587, 0.8413])
    print(
        "weights[0], 68% profile interval: {:.3f} to {:.3f}".format(*result.profile("weights[0]"))
    )
    print("weights[0], 68% posterior interval: {:.3f} to {:.3f}".format(*credible))

    figure, (data, profile, posterior) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    grid = np.linspace(0.5, 9.5, 300)
    data.hist(rates, 24, density=True, color="0.8")
    data.plot(grid, np.exp(result.model.log_pdf(grid)))
    data.set(xlabel="births per woman, 1970", ylabel="density", title="data and fit")
    result.plot_profile("weights[0]", profile).set(title="profile likelihood")
    posterior.hist(weights, 40, density=True, color="0.8")
    posterior.axvspan(*credible, alpha=0.15, linewidth=0)
    posterior.set(xlabel="weights[0]", ylabel="density", title="posterior")
    posterior.sharex(profile)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/mixture.png", dpi=100)
    print("Wrote output/mixture.png.")
