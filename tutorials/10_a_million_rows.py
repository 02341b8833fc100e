# %% [markdown]
# # 10. What changes at a million rows?
#
# The mathematics stays the same. What changes is that rounding errors pile up, that time matters,
# and that it becomes easy to measure that time wrongly. This lesson runs unchanged on a CPU or a
# GPU: JAX uses the best device that it finds. The times that it prints are your machine's, so the
# text quotes none.

# %%
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

print(jax.devices())

random = np.random.default_rng(0)
x = random.standard_normal((1_000_000, 10))
y = 5 + x @ np.arange(1.0, 11) + random.standard_normal(len(x))
print(f"{x.nbytes / 1e6:.0f} MB")


def loss(w, x, y):
    return jnp.mean((w[0] + x @ w[1:] - y) ** 2)


w = jnp.zeros(11)

# %% [markdown]
# ## Honest timing
#
# Three things can spoil a measurement.
#
# - **Compilation.** The first call of a jitted function compiles it. Report that call apart.
# - **Waiting.** JAX hands the work to the device and returns at once. Without
#   `block_until_ready` you time only the handing over.
# - **Transfer.** A NumPy array has to reach the device at each call. `device_put` sends it once.
#
# Other programs can only slow a run down, so take the best of several.


# %%
def milliseconds(function):
    started = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - started)


def best_of(function, repeats=5):
    return min(milliseconds(lambda: jax.block_until_ready(function())) for _ in range(repeats))


gradient = jax.jit(jax.grad(loss))
on_device = jax.block_until_ready(jax.device_put((x, y)))

print(f"first call      {best_of(lambda: gradient(w, *on_device), 1):8.2f} ms")
print(f"later calls     {best_of(lambda: gradient(w, *on_device)):8.2f} ms")
print(f"from NumPy      {best_of(lambda: gradient(w, x, y)):8.2f} ms")
print(f"without waiting {milliseconds(lambda: gradient(w, *on_device)):8.2f} ms (not the truth)")

# %% [markdown]
# A gradient does only a couple of operations on each number that it reads. So its speed is set by
# how fast memory can deliver the rows, and not by arithmetic. That is where a GPU gains, and why
# it gains nothing on a small table.
#
# ## What makes JAX compile again?
#
# The Python body of a jitted function runs only when JAX records it, so a side effect there counts
# the compilations. New *values* reuse the program. A new *shape* or *type* needs another.

# %%
recordings = []


@jax.jit
def counted(w, x, y):
    recordings.append((x.shape, x.dtype.name))
    return loss(w, x, y)


counted(w, x[:100], y[:100])
counted(w + 1, x[100:200], y[100:200])  # new values
counted(w, x[:101], y[:101])  # a new shape
counted(w, x[:100].astype(np.float32), y[:100])  # a new type
print(recordings)
assert len(recordings) == 3

# %% [markdown]
# Notice that `loss` takes the data as arguments. An array that a jitted function merely refers to
# is built into the compiled program. That is harmless for a hundred rows, and slow for a million.
#
# ## Precision
#
# float32 halves the memory to be read, and many GPUs are far faster with it. But it has few
# digits, and a long sum wears them away: once the total is large, each small term is rounded as it
# is added. Libraries add in a tree, which helps. Nothing helps if two large sums are then
# subtracted.

# %%
tenths = np.full(len(x), 0.1, np.float32)
one_by_one, in_a_tree = np.cumsum(tenths)[-1], np.sum(tenths)
print(f"a million tenths: {one_by_one:,.1f} one by one, {in_a_tree:,.1f} in a tree")
assert abs(one_by_one - 1e5) > 100 * abs(in_a_tree - 1e5)

readings = (10_000 + x[:, 0]).astype(np.float32)
shortcut = np.mean(readings**2) - np.mean(readings) ** 2
print(f"variance by mean(x²) − mean(x)²: {shortcut:.3f}, truly {np.var(x[:, 0]):.3f}")
assert abs(shortcut - np.var(x[:, 0])) > 0.5

# %% [markdown]
# Descent forgives rounding, since each step corrects the last. Exact formulas do not. So gradfit
# descends in float32 if you give it float32, and always solves in float64. It also asks for full
# precision in matrix products, which a GPU would otherwise round further.

# %%
exact = gf.normal_equation(gf.Problem(x, y))
single = gf.Problem(x.astype(np.float32), y.astype(np.float32))
run32 = gf.fit(single, gf.sgd(0.25), steps=40)

gap = np.abs(run32.params["slope"] - exact.params["slope"]).max()
print(f"{run32.params['slope'].dtype} descent ends within {gap:.0e} of the exact slopes")
assert gap < 1e-4

# %% [markdown]
# ## The fastest pass is the one you skip
#
# Expand the squared error, with $X$ holding a column of ones:
#
# $$\|Xw - y\|^2 = w^\top (X^\top X)\, w - 2\, w^\top (X^\top y) + y^\top y.$$
#
# The rows appear only in three small sums. Compute those once, and every later step costs the same
# for a million rows as for a dozen.

# %%
design = jnp.column_stack([jnp.ones(len(x)), on_device[0]])
sums = design.T @ design / len(x), design.T @ y / len(x), y @ y / len(x)


@jax.jit
@jax.grad
def small_gradient(w, xtx, xty, yty):
    return w @ xtx @ w - 2 * w @ xty + yty


np.testing.assert_allclose(small_gradient(w, *sums), gradient(w, *on_device))
print(f"from the rows {best_of(lambda: gradient(w, *on_device)):8.3f} ms")
print(f"from the sums {best_of(lambda: small_gradient(w, *sums)):8.3f} ms")

# %% [markdown]
# gradfit does this by itself when it recognises least squares, in a form that avoids the
# subtraction. No other loss collapses like this. For those, there are two ways to save passes:
# make each one count for more, as `solve` does with Newton's method, or take many steps within one
# pass, with minibatches.

# %%
problem = gf.Problem(x, y, loss=gf.losses.huber(2.0))
methods = {
    "10 whole steps": lambda: gf.fit(problem, gf.sgd(1.0), steps=10),
    "1 epoch of batches": lambda: gf.fit(problem, gf.sgd(0.1), steps=1000, batch_size=1000),
    "solve": lambda: gf.solve(problem),
}
results = {name: method() for name, method in methods.items()}  # these calls compile
for name, method in methods.items():
    excess = results[name].loss - results["solve"].loss
    print(f"{name:20} {best_of(method, 2):7.0f} ms, excess loss {excess:.0e}")

assert results["solve"].loss < results["1 epoch of batches"].loss < results["10 whole steps"].loss

# %% [markdown]
# A time means little without the accuracy that it bought, so always print the two together. And
# still look at the residuals. The plot draws a sample of the rows, and says so.

# %%
gf.plot.residuals(results["solve"])
plt.show()

# %% [markdown]
# ## Exercises
#
# **10.1** Compute the variance of float32 `values` accurately, without float64 and without `var`
# or `std`.


# %%
def variance(values):
    return None


check("10.1", variance)

# %% [markdown]
# **10.2** A table may be too large for memory. Compute `x.T @ x` while looking at no more than
# `size` rows at a time.


# %%
def gram_in_blocks(x, size):
    return None


check("10.2", gram_in_blocks)
