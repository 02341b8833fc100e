# %% [markdown]
# # 2. Which way is downhill?
#
# In lesson 1 a formula gave the best line. Without one, we can still ask a smaller question: from
# where I stand, which way does the loss fall? The answer is the **gradient**, the list of the
# loss's derivatives, one for each parameter. This lesson computes it in three ways, and makes them
# check one another.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.engel()


def loss(params):
    residuals = params["intercept"] + params["slope"] * x - y
    return jnp.mean(residuals**2)


params = {"intercept": 100.0, "slope": 0.3}

# %% [markdown]
# ## By hand
#
# The loss is the mean of $r_i^2$, where $r_i = a + b x_i - y_i$. By the chain rule, the derivative
# of $r_i^2$ is $2 r_i$ times the derivative of $r_i$. That is $1$ for the intercept $a$, and $x_i$
# for the slope $b$:
#
# $$\frac{\partial L}{\partial a} = \frac{2}{n} \sum_i r_i, \qquad
# \frac{\partial L}{\partial b} = \frac{2}{n} \sum_i r_i x_i.$$


# %%
def by_hand(params):
    residuals = params["intercept"] + params["slope"] * x - y
    return {"intercept": 2 * np.mean(residuals), "slope": 2 * np.mean(residuals * x)}


print(by_hand(params))
assert by_hand(params)["intercept"] < 0
assert by_hand(params)["slope"] < 0

# %% [markdown]
# Both are negative: raising either parameter would lower the loss. The gradient always points
# *uphill*, so we shall step against it.
#
# ## By finite differences
#
# A derivative is a rise over a run. So nudge one parameter by a small $h$, and see what the loss
# does. This needs no calculus, and works for any function.


# %%
def forward_difference(name, h):
    return (loss({**params, name: params[name] + h}) - loss(params)) / h


sizes = 10.0 ** np.arange(-16, 0.1, 0.5)
errors = [abs(forward_difference("slope", h) / by_hand(params)["slope"] - 1) for h in sizes]
plt.loglog(sizes, errors, "o-")
plt.gca().set(xlabel="nudge h", ylabel="relative error of the derivative")
plt.show()

print(f"the best nudge is {sizes[np.argmin(errors)]:.0e}, with an error of {min(errors):.0e}")
assert min(errors) < min(errors[0], errors[-1]) / 1000

# %% [markdown]
# The error is a V. On the right the nudge is so large that the curve bends within it. On the left
# the two losses are so close that their difference is mostly rounding. Even the best nudge loses
# many digits, and each parameter needs an evaluation of its own. Finite differences are a poor way
# to compute a gradient, but a fine way to check one, since they share no reasoning with the
# derivation.
#
# ## By `jax.grad`
#
# The loss is built from a few operations: multiply, add, subtract, square, average. JAX knows the
# derivative of each. It records which ones the function used, and applies the chain rule backwards
# through that record. This is **automatic differentiation**. It is as exact as the formula by
# hand, and costs a few evaluations of the loss however many parameters there are.

# %%
gradient = jax.grad(loss)  # a new function
print(gradient(params))

for name in params:
    np.testing.assert_allclose(gradient(params)[name], by_hand(params)[name], rtol=1e-10)

# %% [markdown]
# Here is the record for a smaller function and for its derivative. There is no magic in it: the
# derivative is one more short program.


# %%
def square_of_residual(slope):
    return (slope * 3.0 - 5.0) ** 2


print(jax.make_jaxpr(square_of_residual)(1.0))
print(jax.make_jaxpr(jax.grad(square_of_residual))(1.0))

# %% [markdown]
# Because JAX works by recording, the function must use `jax.numpy` and not NumPy on anything that
# depends on the parameters, and should only compute a result from its arguments.
#
# ## Pytrees
#
# We passed a dict, and got back a dict of the same shape. JAX calls any nest of dicts, lists and
# tuples with arrays at the ends a **pytree**, and the arrays its *leaves*. `jax.tree.map` applies
# a function to matching leaves, so code written with it serves a line and a neural network alike.

# %%
nested = {"line": params, "extras": [jnp.ones(3), 2.0]}
print(jax.tree.map(jnp.shape, nested))

nudged = jax.tree.map(lambda value, grad: value - 1e-7 * grad, params, gradient(params))
print(f"one small step against the gradient: {loss(params):.0f} -> {loss(nudged):.0f}")
assert loss(nudged) < loss(params)

# %% [markdown]
# ## When the gradient by hand is wrong
#
# A wrong gradient seldom crashes. It often still points roughly downhill, and the fit is just slow
# or slightly off. Here are two common slips. `check_gradient` compares a gradient with JAX's at
# several points, and looks for the mistake that explains the difference.


# %%
def careless(params):
    residuals = params["intercept"] + params["slope"] * x - y
    return {"intercept": 2 * np.sum(residuals), "slope": np.mean(residuals * x)}


report = gf.check_gradient(loss, careless, params)
print(report)
assert [mistake.kind for mistake in report.mistakes] == ["factor", "factor"]

# %% [markdown]
# It looks at several points because one can mislead. At the optimum the true gradient is zero, and
# so is any multiple of it.
#
# There is also a picture. The gradient defines a tangent line. If the gradient is right, the
# tangent's error shrinks like $h^2$ as the step $h$ does, which is a slope of 2 on log axes. If it
# is wrong, the error shrinks only like $h$.

# %%
gf.plot.gradient_check(report)
plt.show()

# %% [markdown]
# ## In a test
#
# Put this function in a file named `test_gradient.py`, with the code that it uses, and run
# `pytest`. If the gradient is ever wrong, the test fails with the report above.


# %%
def test_gradient():
    gf.testing.assert_gradient(loss, by_hand, params)


test_gradient()

# %% [markdown]
# ## Exercises
#
# **2.1** Add the penalty `strength * slope**2` to the mean squared error, and derive the gradient
# by hand. Return a dict like `params`.


# %%
def penalised_gradient(params, x, y, strength):
    return None


check("2.1", penalised_gradient)

# %% [markdown]
# **2.2** A *central* difference looks at `w + h` and `w - h`, so that the bend cancels. Write it,
# and then add it to the V above.


# %%
def central_difference(f, w, h):
    return None


check("2.2", central_difference)
