# %% [markdown]
# # 9. What if it is not a line?
#
# Nothing in gradient descent needed the model to be a line. This lesson fits a curve whose
# parameters mean something, and asks how well the data pin them down. Then it fits a small neural
# network, whose parameters mean nothing, and meets the price of that freedom.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import gradfit as gf
from gradfit.course import check

# %% [markdown]
# ## A curve
#
# Engel's law says that richer households spend a smaller *share* of their income on food. A power
# law can express that: spending grows as income to some power, and the law holds if the power is
# below one. We measure income in thousands, so that `scale` is the spending at an income of one
# thousand.

# %%
income, food = gf.datasets.engel()


def power_law(params, income):
    return params["scale"] * (income / 1000) ** params["power"]


def residuals(w):
    return power_law({"power": w[0], "scale": w[1]}, income) - food


# %% [markdown]
# The power is not just multiplied by something, so there is no normal equation. But close to any
# guess, every smooth model is nearly linear in its parameters. The **Jacobian** $J$, each
# prediction's derivative in each parameter, plays the part of the matrix $X$. So solve that linear
# problem, move, and repeat. This is the **Gauss-Newton** method.

# %%
w = jnp.array([1.0, 500.0])
for step in range(12):
    jacobian = jax.jacfwd(residuals)(w)
    w = w - jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ residuals(w))
    if step < 5:
        print(f"step {step + 1}: power {w[0]:.6f}, scale {w[1]:.3f}")

# %% [markdown]
# From a poor guess such a step can overshoot wildly. `solve` uses the same idea with a limit on
# the step, which is called Levenberg-Marquardt.

# %%
init = {"power": 1.0, "scale": 500.0}
problem = gf.Problem(income, food, model=power_law, init=init, feature_names=["income"])
curve = gf.solve(problem)
print(curve)
np.testing.assert_allclose([curve.params["power"], curve.params["scale"]], w, rtol=1e-5)

# %% [markdown]
# ## Error bars
#
# The power is below one. But other households would have given another estimate, so how far could
# it move? The curvature answers this too. Where the bowl is steep, noise can barely shift its
# bottom. With independent noise of variance $s^2$, the parameters have the covariance $s^2 (J^\top
# J)^{-1}$. The roots of its diagonal are the **standard errors**.

# %%
variance = jnp.sum(residuals(w) ** 2) / (len(food) - len(w))
errors = jnp.sqrt(jnp.diag(variance * jnp.linalg.inv(jacobian.T @ jacobian)))

classical = gf.summary(curve)
print(classical)
np.testing.assert_allclose(classical.stderr["power"], errors[0], rtol=1e-4)

# %% [markdown]
# That formula assumes that every household is equally noisy, and lesson 1 showed that the rich
# ones vary far more. The *robust* estimate lets each row speak for its own noise. It is much wider
# here, so the classical one was overconfident. Engel's law survives.

# %%
robust = gf.summary(curve, cov="robust")
lower, upper = robust.conf_int(0.95)
print(f"robust 95% interval for the power: {lower['power']:.2f} to {upper['power']:.2f}")
assert robust.stderr["power"] > 2 * classical.stderr["power"]
assert upper["power"] < 1

gf.plot.fit(robust).set_ylabel("spending on food")
plt.show()

# %% [markdown]
# The band is where the *curve* may lie. It is not where the households lie, and most of them are
# outside it.
#
# ## A small network
#
# When no theory suggests a curve, build one from parts. Each *hidden unit* is a smooth step,
# $\tanh(wx + b)$, with its own position and steepness. A weighted sum of enough steps can follow
# any continuous curve. These data are generated.

# %%
random = np.random.RandomState(0)
x = np.sort(random.uniform(-2, 2, 100))
y = np.sin(3 * x) * np.exp(-(x**2) / 3) + 0.1 * random.randn(len(x))


def network(params, x):
    hidden = jnp.tanh(x[:, None] * params["w"] + params["b"])
    return hidden @ params["v"] + params["c"]


def random_start(seed, units=6):
    w, b, v = np.random.RandomState(seed).randn(3, units)
    return {"w": w, "b": b, "v": v / units, "c": 0.0}


net = gf.Problem(x, y, model=network, init=random_start(0))
run = gf.fit(net, optax.adam(0.02), steps=3000)
print(f"loss {run.loss:.4f}, where the noise alone would give {0.1**2:.4f}")
assert run.loss < 0.02

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
gf.plot.fit(run, left)
right.plot(x, jnp.tanh(x[:, None] * run.params["w"] + run.params["b"]) * run.params["v"])
right.set(xlabel="x", ylabel="each hidden unit's part")
plt.show()

# %% [markdown]
# `gf.models.mlp` is the same model with any number of layers.
#
# ## The start now matters
#
# A line could start at zero. The network cannot. With $v = 0$ the hidden units have no effect, so
# $w$ has no gradient. With $w = b = 0$ they output nothing, so $v$ has none. The run sits on a
# **saddle**, and only $c$ moves.

# %%
zeros = jax.tree.map(np.zeros_like, random_start(0))
stuck = gf.fit(net, optax.adam(0.02), init=zeros)
assert not stuck.params["v"].any()
print(f"from zero: loss {stuck.loss:.4f}, {stuck.status}")

# %% [markdown]
# Random starts break the tie, but the loss is no longer one bowl. Different starts end in
# different valleys, most clearly when there are few units to spare. A minimum is now only *local*,
# so try several starts.

# %%
ends = [gf.fit(net, optax.adam(0.02), steps=3000, init=random_start(s, 2)).loss for s in range(8)]
print(np.round(ends, 3))
assert max(ends) > 1.2 * min(ends)

# %% [markdown]
# Swapping two hidden units leaves every prediction as it was, so no single weight has a meaning,
# or an error bar worth giving. Judge a network by its loss on validation rows, as in lesson 8.
#
# ## Exercises
#
# **9.1** Perhaps spending levels off. Write a model that is zero at `x = 0`, approaches
# `params["top"]`, and is halfway there at `x = params["half"]`, as a ratio of two straight lines.
# Then fit it to Engel's data, and compare its loss with the power law's.


# %%
def saturating(params, x):
    return None


check("9.1", saturating)

# %% [markdown]
# **9.2** How many parameters has a network with one hidden layer and one output?


# %%
def network_size(features, hidden_units):
    return None


check("9.2", network_size)
