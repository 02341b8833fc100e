# %% [markdown]
# # 3. Can we walk to the bottom?
#
# The gradient points uphill. So take a small step the other way, look again, and repeat. That is
# **gradient descent**:
#
# $$\theta \leftarrow \theta - \eta \, \nabla L(\theta).$$
#
# The *learning rate* $\eta$ sets the size of the steps. This lesson writes the loop, makes it
# fast, and watches it run.

# %%
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.line()


def loss(params):
    return jnp.mean((params["intercept"] + params["slope"] * x - y) ** 2)


start = {"intercept": 0.0, "slope": 0.0}
rate = 1e-4

# %% [markdown]
# ## The loop
#
# `jax.value_and_grad` returns the loss along with its gradient, since it has computed it anyway. A
# step makes new parameters and leaves the old ones alone, so keeping a history is just keeping a
# list.


# %%
def step(params):
    value, grads = jax.value_and_grad(loss)(params)
    return {name: params[name] - rate * grads[name] for name in params}, value


path = [start]
for k in range(15):
    params, value = step(path[-1])
    print(f"step {k:2}  loss {value:8.2f}  slope {path[-1]['slope']:.4f}")
    path.append(params)

assert loss(path[-1]) < loss(start) / 10

# %% [markdown]
# The first steps are long and the later ones short, although the rate never changes. The step is
# the rate times the gradient, and the ground levels out near the bottom.
#
# ## Making it fast
#
# Each turn of that loop has Python record the loss, differentiate it, and run the operations one
# at a time. `jax.jit` does the recording once, and compiles the whole step. The first call pays
# for the compilation, and later calls reuse it.


# %%
def seconds(function):
    function()  # the first call compiles
    started = time.perf_counter()
    jax.block_until_ready(function())  # JAX may return before it has finished
    return time.perf_counter() - started


def repeat(one_step, count):
    params = start
    for _ in range(count):
        params, _ = one_step(params)
    return params


compiled_step = jax.jit(step)
print(f"plain    {seconds(lambda: repeat(step, 200)):.4f} s")
print(f"compiled {seconds(lambda: repeat(compiled_step, 200)):.4f} s")

# %% [markdown]
# Now most of the time goes on calling the compiled step from Python. `jax.lax.scan` moves the loop
# itself into the compiled program. It threads a *carry*, here the parameters, from turn to turn,
# and stacks up whatever else each turn returns.


# %%
@jax.jit
def descend(params):
    return jax.lax.scan(lambda params, _: step(params), params, length=200)


print(f"scan     {seconds(lambda: descend(start)):.4f} s")

final, losses = descend(start)
np.testing.assert_allclose(final["slope"], repeat(compiled_step, 200)["slope"])
np.testing.assert_allclose(losses[15], loss(path[15]))

# %% [markdown]
# One trap: `jit` recorded `rate` as a constant. Change that variable now, and `descend` will go on
# using the old value. Anything that may change should be an argument.
#
# ## The same loop in gradfit
#
# `gf.fit` is this loop, with the history kept. `gf.sgd` wraps the step that we wrote. Row 0 of the
# table is the start.

# %%
problem = gf.Problem(x, y)
run = gf.fit(problem, gf.sgd(rate), steps=15)
print(run.history)

np.testing.assert_allclose(run.history.params["slope"], [params["slope"] for params in path])

# %% [markdown]
# There are two ways to see a run. On the left, the line moves over the data. On the right, each
# possible line is one point, and the contours join lines of equal loss. Descent always leaves a
# point at right angles to its contour, although axes with different scales can hide that.

# %%
gf.plot.animate(run)

# %% [markdown]
# ## Choosing the rate
#
# A rate that is too small wastes steps. A larger one overshoots the bottom and zigzags. Larger
# still, each overshoot lands higher than the last, and the run **diverges**.

# %%
rates = gf.sweep(problem, gf.sgd, [1e-5, 1e-4, 2.8e-4, 3.2e-4], steps=30)
print(rates)
assert rates.fits[3.2e-4].status == "diverged"

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
gf.plot.convergence(rates, left)
gf.plot.params(rates, right, params=["slope"])
plt.show()

# %% [markdown]
# ## Did we arrive?
#
# The two middle rates seem to level off at the same loss. It is tempting to call that the
# optimum. But we know the optimum from lesson 1, so we can look.

# %%
exact = gf.normal_equation(problem)
for name in start:
    print(f"{name:10} descent {run.params[name]:.3f}   exact {exact.params[name]:.3f}")

assert run.params["intercept"] < exact.params["intercept"] / 100
assert run.status == "stopped"

# %% [markdown]
# The slope is close, but the intercept has not gone a hundredth of its way. A loss that has
# stopped changing does not show that a run has converged, and gradfit calls this one "stopped".
# The next lesson finds out why.
#
# ## Exercises
#
# **3.1** Our `step` works only for a flat dict. Write one that works for any pytree.


# %%
def sgd_step(params, grads, rate):
    return None


check("3.1", sgd_step)

# %% [markdown]
# **3.2** Suppose the loss were the *sum* of squared errors, on the same data. Which rate would
# take exactly the steps that `1e-4` took? Work it out, and then try it with
# `problem.replace(loss=gf.losses.sse)`.

# %%
rate_for_the_sum = None

check("3.2", rate_for_the_sum)
