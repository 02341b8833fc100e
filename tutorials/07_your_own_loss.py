# %% [markdown]
# # 7. What should an error cost?
#
# The squared error was a choice. It says that a miss of 10 is as bad as a hundred misses of 1, and
# that too high is as bad as too low. When that is not what you believe, write down what you do
# believe. JAX will differentiate it, and the rest of the machinery stays as it is.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

# %% [markdown]
# ## A loss decides what is estimated
#
# Take the simplest model, one number for all rows, and try every value of it. Under the squared
# error the best is the **mean**, which one wild value can drag anywhere. Under the absolute error
# it is the **median**.

# %%
values = jnp.array([2.0, 3.0, 4.0, 5.0, 86.0])
guesses = jnp.linspace(0, 100, 1001)


def best_constant(cost):
    return guesses[jnp.argmin(jax.vmap(lambda guess: cost(guess - values).mean())(guesses))]


print(f"squared: {best_constant(jnp.square):.1f}, absolute: {best_constant(jnp.abs):.1f}")
np.testing.assert_allclose(best_constant(jnp.square), values.mean())
np.testing.assert_allclose(best_constant(jnp.abs), jnp.median(values))

# %% [markdown]
# ## Outliers
#
# The derivative of a loss is how hard one row pulls on the fit. Under the square, the pull grows
# without limit. Under the absolute value every row pulls equally, but the loss has a *kink* at
# zero, which descent hops across for ever. **Huber's** loss joins the two: a square near zero, and
# straight beyond a threshold. Under Cauchy's, the pull of a far row fades away, at the price of
# local minima.


# %%
def huber(predictions, targets, delta=1.0):
    size = jnp.abs(predictions - targets)
    return jnp.where(size <= delta, size**2 / 2, delta * (size - delta / 2))


shapes = {"squared": gf.losses.mse, "absolute": gf.losses.mae, "Huber": huber}
gf.plot.loss_shapes({**shapes, "Cauchy": gf.losses.cauchy()}, span=2.5)
plt.show()

# %% [markdown]
# A loss may return one value for each row, and gradfit takes the mean. `solve` finds the optimum
# of any loss, by whichever method suits it. Let us slip a decimal point in three of Engel's
# households, and see which fit notices. The threshold is in the units of $y$, and should be about
# the size of an ordinary residual.

# %%
income, food = gf.datasets.engel()
mistyped = food.copy()
mistyped[np.argsort(income)[-12:-9]] *= 10

fits, shifts = {}, {}
for name, loss in {"squared": gf.losses.mse, "Huber": lambda p, y: huber(p, y, 100.0)}.items():
    clean = gf.solve(gf.Problem(income, food, loss=loss))
    fits[name] = gf.solve(gf.Problem(income, mistyped, loss=loss))
    shifts[name] = abs(fits[name].params["slope"] - clean.params["slope"])
    print(f"{name:8} slope {clean.params['slope']:.3f} -> {fits[name].params['slope']:.3f}")
assert shifts["Huber"] < shifts["squared"] / 10

plt.scatter(income, mistyped, s=10, color="grey")
for name, fit in fits.items():
    plt.plot(np.sort(income), fit.predict(np.sort(income)), label=name)
plt.gca().set(xlabel="income", ylabel="spending on food")
plt.legend()
plt.show()

# %% [markdown]
# ## Quantiles
#
# Now tilt the absolute error. Charge $q$ for each unit by which the prediction is too low, and $1
# - q$ for each unit too high. The pulls balance when a share $q$ of the rows lies below the line.
# Several such lines describe the whole spread of the data, and not only its middle.


# %%
def pinball(q):
    return lambda p, y: jnp.where(p < y, q * (y - p), (1 - q) * (p - y))


plt.scatter(income, food, s=10, color="grey")
for q in (0.1, 0.5, 0.9):
    fit = gf.solve(gf.Problem(income, food, loss=pinball(q)))
    below = np.mean(food < fit.predict(income))
    assert abs(below - q) < 0.01
    plt.plot(np.sort(income), fit.predict(np.sort(income)), label=f"q = {q}: {below:.0%} below")
plt.gca().set(xlabel="income", ylabel="spending on food")
plt.legend()
plt.show()

# %% [markdown]
# ## Counts
#
# There is a general recipe for a loss: say how the data arise, and take minus the log of their
# probability. Gaussian noise gives the squared error. Counts of independent events follow the
# **Poisson** law, $P(y) = \mu^y e^{-\mu} / y!$. The rate $\mu$ must be positive, so let the model
# predict its log, $z$. Dropping the term that does not depend on $z$ leaves $e^z - yz$. These
# counts are generated, so that we know the answer.


# %%
def poisson(log_rates, counts):
    return jnp.exp(log_rates) - counts * log_rates


days = np.linspace(0, 30, 120)
cases = np.random.RandomState(0).poisson(np.exp(-1 + 0.15 * days))

growth = gf.solve(gf.Problem(days, cases, loss=poisson, feature_names=["day"]))
print(growth)
np.testing.assert_allclose(growth.params["slope"], 0.15, atol=0.01)

built_in = gf.solve(growth.problem.replace(loss=gf.losses.poisson))
gf.plot.fit(built_in, band=0.95).set_ylabel("count")
plt.show()

# %% [markdown]
# ## The NaN traps
#
# A loss can have the right values and a useless gradient. There are three usual ways.
#
# **A root at zero.** The slope of $\sqrt u$ is infinite at zero, and the chain rule multiplies it
# by zero. It strikes just when the fit becomes perfect.
#
# **The branch not taken.** `jnp.where` computes and differentiates *both* branches, and multiplies
# the unwanted one by zero. But zero times NaN is NaN.
#
# **A huge number on the way.** $\log(1 + e^z)$ is about $z$ for large $z$, but $e^z$ overflows
# first.

# %%
print("root:    ", jax.grad(jnp.linalg.norm)(jnp.zeros(2)))
print("branch:  ", jax.grad(lambda r: jnp.where(r > 0, jnp.sqrt(r), -r))(-1.0))
print("overflow:", jnp.log(1 + jnp.exp(1000.0)), "in place of", jax.nn.softplus(1000.0))

# %% [markdown]
# Ordinary test values show none of these. `check_loss` goes looking for them, so run it on each
# new loss before you fit. In a test suite, use `gf.testing.assert_loss`.

# %%
traps = {
    "nan_gradient": lambda p, y: jnp.where(p > y, jnp.sqrt(p - y), y - p),
    "overflow": lambda z, y: jnp.log(1 + jnp.exp(z)) - y * z,
}
for kind, trap in traps.items():
    report = gf.check_loss(trap)
    print(report, end="\n\n")
    assert report.mistakes[0].kind == kind

print(gf.check_loss(huber))

# %% [markdown]
# ## Exercises
#
# **7.1** A baker loses 3 for each loaf too few, and 1 for each loaf too many. Write the mean cost.
# Which quantile does it estimate?


# %%
def bakers_loss(predictions, targets):
    return None


check("7.1", bakers_loss)

# %% [markdown]
# **7.2** Write a function that is $\sqrt r$ for $r > 0$ and zero elsewhere, with a gradient that
# is never NaN.


# %%
def safe_root(r):
    return None


check("7.2", safe_root)
