# %% [markdown]
# # 1. Which line is best?
#
# We have some points that roughly follow a line. This lesson turns "roughly" into a number, and
# then finds the line that makes that number smallest. Everything later in the course is a
# variation on those two moves.
#
# You need some Python and NumPy, and to remember what a derivative is. `jax.numpy` works like
# NumPy, and we use it because later lessons will differentiate what we write. On Colab, first
# upload the project's folder and run `%pip install ./gradfit`.

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.line()
plt.scatter(x, y, s=12)
plt.gca().set(xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# ## A line by eye
#
# A **model** is a function from *parameters* and inputs to predictions. A line has two parameters:
# its height at $x = 0$, the intercept, and how fast it rises, the slope. We keep them in a dict,
# apart from the function, so that we can try many lines with one model.


# %%
def model(params, x):
    return params["intercept"] + params["slope"] * x


guess = {"intercept": 20.0, "slope": 1.0}
residuals = model(guess, x) - y

plt.scatter(x, y, s=12)
plt.plot(x, model(guess, x), color="black")
plt.vlines(x, y, model(guess, x), color="grey", linestyles="dashed", linewidths=0.7)
plt.gca().set(xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# Each dashed line is a **residual**: the prediction minus the target. This guess is too high on
# the left and too low on the right. To compare it with another guess we need one number for all
# the residuals together.
#
# ## A number for "how wrong"
#
# Adding the residuals up will not do. Those above the line cancel those below, so a flat line
# through the middle of the data would look perfect.

# %%
flat = {"intercept": y.mean(), "slope": 0.0}
print(f"sum of the flat line's residuals: {np.sum(model(flat, x) - y):.6f}")
assert abs(np.sum(model(flat, x) - y)) < 1e-6

# %% [markdown]
# Squaring makes every residual count against the line, and a large one count much more than a
# small one. A function that scores predictions like this is called a **loss**. The two usual forms
# are the *sum* and the *mean* of squared errors:
#
# $$\text{SSE} = \sum_i r_i^2, \qquad \text{MSE} = \frac{1}{n} \sum_i r_i^2.$$


# %%
def sse(params):
    return jnp.sum((model(params, x) - y) ** 2)


def mse(params):
    return jnp.mean((model(params, x) - y) ** 2)


for params in (flat, guess, {"intercept": 0.0, "slope": 1.5}):
    print(f"slope {params['slope']}: SSE {sse(params):9.0f}, MSE {mse(params):7.1f}")
    assert jnp.isclose(sse(params), len(x) * mse(params))

# %% [markdown]
# They differ only by the factor $n$, so they put any two lines in the same order and agree on the
# best. The mean has one advantage: it does not grow when we collect more data. Its square root is
# the size of a typical residual, in the units of $y$.
#
# ## The bowl
#
# Hold the intercept still, and draw the loss as the slope changes. Each residual is a straight
# function of the slope, so the loss is a parabola. It has one lowest point, and there it is level.

# %%
slopes = np.linspace(0, 3, 61)
plt.plot(slopes, [mse({"intercept": 0.0, "slope": slope}) for slope in slopes])
plt.gca().set(xlabel="slope", ylabel="mean squared error")
plt.show()

# %% [markdown]
# ## The exact answer
#
# With both parameters free the loss is a bowl, and at its bottom it is level in both directions.
# Write $a$ for the intercept and $b$ for the slope, and set both derivatives to zero:
#
# $$\sum_i (a + b x_i - y_i) = 0, \qquad \sum_i (a + b x_i - y_i)\, x_i = 0.$$
#
# The first says that the residuals average to zero, so $a = \bar y - b \bar x$: the line passes
# through the point of means. Putting that into the second gives
#
# $$b = \frac{\sum_i (x_i - \bar x)(y_i - \bar y)}{\sum_i (x_i - \bar x)^2}.$$

# %%
slope = np.sum((x - x.mean()) * (y - y.mean())) / np.sum((x - x.mean()) ** 2)
best = {"intercept": y.mean() - slope * x.mean(), "slope": slope}
print(f"intercept {best['intercept']:.3f}, slope {slope:.3f}, loss {mse(best):.1f}")

# %% [markdown]
# A derivation can hide a slip, so check it in two ways that do not depend on it. NumPy has its own
# routine for this fit. And if we are at the bottom, a nudge in any direction must make the loss
# rise.

# %%
np.testing.assert_allclose([best["slope"], best["intercept"]], np.polyfit(x, y, 1))

for name in best:
    for nudge in (-0.01, 0.01):
        assert mse({**best, name: best[name] + nudge}) > mse(best)

# %% [markdown]
# ## The same thing in gradfit
#
# A `Problem` holds the data, a model and a loss. Unless you say otherwise they are a line and the
# mean squared error. The two conditions above are called the *normal equations*, and
# `normal_equation` solves them for any number of features. `record` scores a guess of your own.

# %%
problem = gf.Problem(x, y)
exact = gf.normal_equation(problem)
np.testing.assert_allclose(exact.params["slope"], best["slope"])

comparison = gf.compare(problem, {"by eye": gf.record(problem, guess)})
print(comparison)
gf.plot.fit(comparison)
plt.show()

# %% [markdown]
# The best loss is not zero, because the points are not on any line. What matters about a guess is
# its *excess*: how far its loss is above the best.
#
# ## Real data
#
# In the nineteenth century Ernst Engel studied what Belgian households spent on food. The slope is
# the part of each extra franc of income that went on it.

# %%
income, food = gf.datasets.engel()
engel = gf.normal_equation(gf.Problem(income, food, feature_names=["income"]))
print(engel)
gf.plot.fit(engel).set_ylabel("spending on food")
plt.show()

# %% [markdown]
# The residuals fan out as income grows, and one rich household pulls the whole line down. The
# squared error was a choice, and lesson 7 makes other ones. Most of them have no formula for the
# best line. The next lessons build a method that needs none.
#
# ## Exercises
#
# Replace each `None` and run the cell. `check` tells you if the answer is right, or gives a hint.
#
# **1.1** Write the mean absolute error.


# %%
def mae(predictions, targets):
    return None


check("1.1", mae)

# %% [markdown]
# **1.2** Some lines must pass through the origin: no income, no spending. Derive the slope that
# minimises the squared error of `slope * x`.


# %%
def slope_through_origin(x, y):
    return None


check("1.2", slope_through_origin)
