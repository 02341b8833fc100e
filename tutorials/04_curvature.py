# %% [markdown]
# # 4. Why does the intercept stall?
#
# In lesson 3, descent found the slope in a few steps and left the intercept almost where it began.
# A larger rate blew up. Nothing was wrong with the code. The cause is the *shape* of the loss, and
# once we can measure that shape, we can predict the whole run and cure it.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.line()
problem = gf.Problem(x, y)
run = gf.fit(problem, gf.sgd(1e-4), steps=15)
gf.plot.landscape(run)
plt.show()

# %% [markdown]
# The bowl is really a long, narrow valley. The run drops down the steep wall, and then has the
# whole valley floor to crawl along.
#
# ## One parameter
#
# Take the simplest bowl, $L(w) = \tfrac12 \lambda w^2$. Its second derivative $\lambda$ is its
# **curvature**. The gradient is $\lambda w$, so one step is
#
# $$w \leftarrow w - \eta \lambda w = (1 - \eta\lambda)\, w.$$
#
# Every step multiplies the error by the same factor, $1 - \eta\lambda$. That factor tells the
# whole story:
#
# | $\eta\lambda$ | factor | the run |
# | --- | --- | --- |
# | near 0 | just under 1 | crawls |
# | 1 | 0 | arrives in one step |
# | between 1 and 2 | between −1 and 0 | zigzags in |
# | above 2 | below −1 | diverges |

# %%
for product in (0.1, 1.0, 1.8, 2.1):
    errors = [1.0]
    for _ in range(12):
        errors.append(errors[-1] - product * jax.grad(lambda w: w**2 / 2)(errors[-1]))
    np.testing.assert_allclose(errors, (1 - product) ** np.arange(13), atol=1e-9)
    plt.plot(errors, "o-", markersize=3, label=f"rate × curvature = {product}")
plt.gca().set(xlabel="step", ylabel="error")
plt.legend()
plt.show()

# %% [markdown]
# ## Two parameters
#
# With more parameters, the second derivatives form a matrix, the **Hessian**. Its *eigenvectors*
# are the axes of the elliptical contours, and its *eigenvalues* are the curvatures along those
# axes. Along each axis, descent behaves exactly like the one-parameter bowl, and takes no notice
# of the others.


# %%
def loss(w):  # w holds the intercept and the slope
    return jnp.mean((w[0] + w[1] * x - y) ** 2)


curvatures, directions = jnp.linalg.eigh(jax.hessian(loss)(jnp.zeros(2)))
for curvature, direction in zip(curvatures, directions.T, strict=True):
    print(f"curvature {curvature:9.3f} along (intercept, slope) = {np.round(direction, 3)}")

flat, steep = curvatures
assert abs(directions[0, 0]) > 0.99  # the flat direction is nearly all intercept

# %% [markdown]
# The steep direction is nearly all slope. That makes sense: raising the intercept by one moves
# each prediction by one, but raising the slope by one moves it by $x$, which is large.
#
# Both directions have to share one rate. The steep one sets the limit, $\eta <
# 2/\lambda_\text{max}$, and the flat one then shrinks by only $1 - \eta\lambda_\text{min}$ a step.
# The ratio $\lambda_\text{max}/\lambda_\text{min}$, the **condition number**, is about how many
# steps it takes to get anywhere.

# %%
print(f"largest stable rate {2 / steep:.3g}, condition number {steep / flat:,.0f}")
needed = int(np.log(0.01) / np.log(1 - 1e-4 * flat))
print(f"at a rate of 1e-4, the flat error needs {needed:,} steps to shrink a hundredfold")

# %% [markdown]
# ## Test the theory
#
# If this is right, we can predict the parameters after any number of steps without running them.
# Split the starting error along the two axes, shrink each part by its own factor, and put them
# back together.

# %%
optimum = np.polyfit(x, y, 1)[::-1]


def predicted(steps):
    parts = directions.T @ (0 - optimum)
    return optimum + directions @ ((1 - 1e-4 * curvatures) ** steps * parts)


long_run = gf.fit(problem, gf.sgd(1e-4), steps=needed)
for steps in (15, 10_000, needed):
    actual = long_run.at(steps).params
    print(f"step {steps:6}: intercept {actual['intercept']:.5f}, theory {predicted(steps)[0]:.5f}")
    np.testing.assert_allclose([actual["intercept"], actual["slope"]], predicted(steps), rtol=1e-6)

gf.plot.params(long_run)
plt.show()

# %% [markdown]
# So descent does find the optimum. It only takes absurdly long. And the stability limit is as
# sharp as the theory says:

# %%
print(gf.curvature(problem))
gf.plot.sweep(gf.sweep(problem, gf.sgd, np.geomspace(1e-6, 1e-3, 19), steps=10_000))
plt.show()

edge = gf.sweep(problem, gf.sgd, [1.99 / steep, 2.01 / steep])
assert [fit.status for fit in edge.fits.values()] == ["stopped", "diverged"]

# %% [markdown]
# ## The cure: change the shape
#
# The valley comes from how we wrote the line down, and not from the data. For a line, the Hessian
# is
#
# $$2 \begin{pmatrix} 1 & \bar x \\ \bar x & \overline{x^2} \end{pmatrix}.$$
#
# *Centring* $x$ makes $\bar x$ zero, so that the two parameters stop interfering. *Scaling* it to
# a standard deviation of one makes $\overline{x^2}$ one, so that they are equally steep. Doing
# both is called **standardising**. The bowl is then round, and the gradient points straight at its
# bottom.

# %%
z = (x - x.mean()) / x.std()


def round_loss(w):
    return jnp.mean((w[0] + w[1] * z - y) ** 2)


np.testing.assert_allclose(jax.hessian(round_loss)(jnp.zeros(2)), 2 * np.eye(2), atol=1e-9)

w = jnp.zeros(2) - 0.5 * jax.grad(round_loss)(jnp.zeros(2))  # a single step
np.testing.assert_allclose(round_loss(w), loss(optimum))

# %% [markdown]
# ## Ask gradfit
#
# `explain` does this analysis for any run, and tries its advice before it gives it.
# `standardize=True` descends on the round bowl, and reports the parameters in your own units.

# %%
explanation = gf.explain(run)
print(explanation)
assert gf.fit(problem, **explanation.advice).status == "converged"

# %% [markdown]
# Standardising is not a cure for everything. Longley's six economic series all rise together over
# the years. Scaling cannot separate them, and the valley remains. Lesson 6 has optimisers for such
# cases.

# %%
longley = gf.Problem(*gf.datasets.longley())
remaining = gf.curvature(longley, standardize=True).condition_number
print(f"condition number {gf.curvature(longley).condition_number:.1e}, then {remaining:,.0f}")
assert remaining > 1000

# %% [markdown]
# ## Exercises
#
# **4.1** Find the largest stable rate for a line through `gf.datasets.engel()`, with
# `jax.hessian`.

# %%
largest_stable_rate = None

check("4.1", largest_stable_rate)

# %% [markdown]
# **4.2** You fitted `intercept + slope * z`, with `z = (x - mean) / spread`. Return the intercept
# and the slope of the same line in terms of `x`.


# %%
def original_units(intercept, slope, mean, spread):
    return None


check("4.2", original_units)
