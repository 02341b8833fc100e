# %% [markdown]
# # 5. What is inside `LinearRegression`?
#
# So far each row had one feature. With several, the model is $\hat y = a + b_1 x_1 + b_2 x_2 +
# \dots$, and it still has an exact answer. This lesson builds a class like scikit-learn's around
# that answer, and then finds two ways to break it. It needs scikit-learn, as a check.

# %%
import warnings

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn import linear_model

import gradfit as gf
from gradfit.course import check

# %% [markdown]
# ## The normal equation
#
# Put the rows into a matrix $X$, with a first column of ones. The intercept is then just the slope
# for that column, and all the predictions are $X\theta$. The gradient of $\|X\theta - y\|^2$ is
# $2X^\top(X\theta - y)$, which is zero where
#
# $$X^\top X \, \theta = X^\top y.$$
#
# This is a square linear system, with one equation for each parameter. We *solve* it. Forming the
# inverse of $X^\top X$ would be more work, and less accurate.


# %%
def with_ones(x):
    return jnp.column_stack([jnp.ones(len(x), x.dtype), x])


class LinearRegression:
    def fit(self, x, y):
        design = with_ones(x)
        self.theta = jnp.linalg.solve(design.T @ design, design.T @ y)
        return self

    def predict(self, x):
        return with_ones(x) @ self.theta


# %% [markdown]
# Try a new method first on data whose answer you know. These points were drawn around the plane $y
# = 4 + 2x_0 + 3x_1$.

# %%
x, y = gf.datasets.plane()
ours, theirs = LinearRegression().fit(x, y), linear_model.LinearRegression().fit(x, y)
print(ours.theta)

np.testing.assert_allclose(ours.theta, [4, 2, 3], atol=0.02)
np.testing.assert_allclose(ours.theta, [theirs.intercept_, *theirs.coef_])

gf.plot.fit(gf.normal_equation(gf.Problem(x, y)))
plt.show()

# %% [markdown]
# The equation has a picture. $X^\top r = 0$ says that the residuals are at right angles, or
# *normal*, to every column. Nothing that is linear in the features is left in them.

# %%
residuals = ours.predict(x) - y
np.testing.assert_allclose(with_ones(x).T @ residuals, 0, atol=1e-8)

# %% [markdown]
# ## Judge it on rows that it has not seen
#
# That makes the training residuals look better than they should: the fit has used up some of the
# noise. So hold rows back. This table records the ammonia that a chemical plant lost, against
# three of its settings. We cannot draw four dimensions, but we can always draw the residuals
# against the predictions. A curve there means that the model is missing something, and a fan that
# the noise is uneven.

# %%
x, y = gf.datasets.stackloss()
held_out = np.arange(len(y)) % 3 == 2
names = gf.datasets.feature_names("stackloss")
fit = gf.normal_equation(gf.Problem(x[~held_out], y[~held_out], feature_names=names))
print(fit)

np.testing.assert_allclose(
    LinearRegression().fit(x[~held_out], y[~held_out]).predict(x), fit.predict(x)
)
test_loss = fit.loss_on(x[held_out], y[held_out])
print(f"training loss {fit.loss:.1f}, test loss {test_loss:.1f}")
assert test_loss > fit.loss

gf.plot.residuals(fit, validation=(x[held_out], y[held_out]))
plt.show()

# %% [markdown]
# Each slope is the effect of its feature *with the others held still*. It can differ a great deal
# from the slope of that feature alone, because features move together.

# %%
alone = np.polyfit(x[~held_out, 1], y[~held_out], 1)[0]
print(f"{names[1]}: {alone:.2f} alone, {fit.params['slope'][1]:.2f} beside the others")

# %% [markdown]
# ## Breaking it: a redundant column
#
# Add the water temperature again, in Fahrenheit. The new column holds no new information, so any
# effect can be shared between the two in endless ways. $X^\top X$ is **singular**. `solve` does
# not complain. It returns NaN, or one of the endless answers, chosen by rounding error: even the
# order of the rows can change it.

# %%
redundant = np.column_stack([x, 1.8 * x[:, 1] + 32])
print(LinearRegression().fit(redundant, y).theta)
print(LinearRegression().fit(redundant[::-1], y[::-1]).theta)
assert np.linalg.matrix_rank(with_ones(redundant)) < 1 + redundant.shape[1]

# %% [markdown]
# The predictions are still well defined. gradfit finds the dependent columns, names them, and
# returns the smallest slopes that give those predictions.

# %%
with warnings.catch_warnings(record=True, action="always") as caught:
    safe = gf.normal_equation(gf.Problem(redundant, y, feature_names=[*names, "fahrenheit"]))
print(caught[0].message)

np.testing.assert_allclose(safe.predict(redundant), LinearRegression().fit(x, y).predict(x))

# %% [markdown]
# ## Breaking it: float32
#
# A float64 number has about 16 digits, and a float32 about 7. JAX uses float32 unless told
# otherwise, and importing gradfit told it otherwise. Here is why. Solving a system loses about as
# many digits as its condition number has, and $X^\top X$ has the *square* of the condition number
# of $X$. A column of years is nearly a multiple of the column of ones, which is enough to lose
# them all.

# %%
assert (np.finfo(np.float64).precision + 1, np.finfo(np.float32).precision + 1) == (16, 7)

years = np.arange(2000, 2021, dtype=np.float32)
target = 3 * years + 1
print(f"condition number of XᵀX: {np.linalg.cond(np.array(with_ones(years), float)) ** 2:.0e}")

naive = LinearRegression().fit(years, target).theta
careful = gf.normal_equation(gf.Problem(years, target)).params
print(f"ours:    intercept {naive[0]:.4f}, slope {naive[1]:.4f}")
print(f"gradfit: intercept {careful['intercept']:.4f}, slope {careful['slope']:.4f}")

assert not np.isclose(naive[0], 1, rtol=0.01)
np.testing.assert_allclose([careful["intercept"], careful["slope"]], [1, 3])

# %% [markdown]
# This is the valley of lesson 4 again, and it has the same cure. Centre the features before
# forming $X^\top X$, and even float32 copes.

# %%
centred = LinearRegression().fit(years - years.mean(), target - target.mean())
np.testing.assert_allclose(centred.theta[1], 3, rtol=1e-5)

# %% [markdown]
# gradfit centres, scales and works in float64. Where that is still not enough it switches to a QR
# factorisation, which never squares the condition number.
#
# ## Exercises
#
# **5.1** $R^2$ is the share of the targets' variation around their mean that the model explains.
# Write it.


# %%
def r_squared(predictions, targets):
    return None


check("5.1", r_squared)

# %% [markdown]
# **5.2** Let some rows count more: minimise $\sum_i w_i r_i^2$. Derive the normal equation, and
# return $\theta$. `design` already has its column of ones.


# %%
def weighted_fit(design, y, weights):
    return None


check("5.2", weighted_fit)
