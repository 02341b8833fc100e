# %% [markdown]
# # 6. Can we take better steps?
#
# Plain descent forgets each gradient as soon as it has used it. The optimisers in this lesson
# remember something, and use it to cross a narrow valley faster. We write two by hand, check them
# against optax, and then ask what happens when each step sees only a few of the rows.
#
# The data are Longley's, already standardised. Their features are so strongly correlated that a
# valley remains.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import gradfit as gf
from gradfit.course import check

x, y = gf.datasets.longley()
x, y = (x - x.mean(axis=0)) / x.std(axis=0), (y - y.mean()) / y.std()


def loss(w):
    return jnp.mean((x @ w - y) ** 2)


gradient = jax.jit(jax.grad(loss))
start = jnp.zeros(x.shape[1])
flat, *_, steep = jnp.linalg.eigvalsh(jax.hessian(loss)(start))
print(f"condition number {steep / flat:,.0f}")

# %% [markdown]
# ## Momentum
#
# Keep a *velocity*: a running sum of the gradients, in which old ones fade by a factor $\beta$.
#
# $$v \leftarrow \beta v + \nabla L(w), \qquad w \leftarrow w - \eta v.$$
#
# Across the valley, the gradients keep changing sign, and cancel in the sum. Along it they all
# agree, and add up to $1/(1-\beta)$ times one gradient. So the steps grow in just the direction
# where they were too short.


# %%
def momentum(steps, rate, beta):
    w, velocity = start, 0 * start
    for _ in range(steps):
        velocity = beta * velocity + gradient(w)
        w = w - rate * velocity
    return w


for beta in (0.0, 0.9, 0.97):
    print(f"beta {beta:4}: loss {loss(momentum(500, 0.1, beta)):.6f} after 500 steps")
assert loss(momentum(500, 0.1, 0.9)) < loss(momentum(500, 0.1, 0.0))

# %% [markdown]
# Plain descent needs a number of steps in proportion to the condition number $\kappa$. With the
# best $\beta$ and $\eta$, momentum needs only $\sqrt\kappa$. More is not always better: with
# $\beta$ too near one, the run swings to and fro like a ball without friction.

# %%
root = float(jnp.sqrt(steep / flat))
best_beta = ((root - 1) / (root + 1)) ** 2
best_rate = float(4 / (jnp.sqrt(steep) + jnp.sqrt(flat)) ** 2)
print(f"best beta {best_beta:.3f}, best rate {best_rate:.3f}")

# %% [markdown]
# ## Adam
#
# Adam keeps two running averages for each parameter: of the gradient, as momentum does, and of its
# square. It divides the first by the root of the second. The size of the gradient cancels, so each
# parameter moves by about the rate, whatever its units. Both averages start at zero, and dividing
# by $1 - \beta^t$ makes up for that.


# %%
def adam(steps, rate):
    w, mean, square = start, 0 * start, 0 * start
    for t in range(1, steps + 1):
        grads = gradient(w)
        mean = 0.9 * mean + 0.1 * grads
        square = 0.999 * square + 0.001 * grads**2
        w = w - rate * (mean / (1 - 0.9**t)) / (jnp.sqrt(square / (1 - 0.999**t)) + 1e-8)
    return w


print(adam(1, 0.1))
np.testing.assert_allclose(jnp.abs(adam(1, 0.1)), 0.1, rtol=1e-6)

# %% [markdown]
# That cures parameters on different *scales*. It does little for a valley that runs diagonally, as
# this one does, since it treats each parameter alone.
#
# ## optax
#
# Both loops have one shape: a *state*, and a rule that turns a gradient and the state into an
# update. optax packs each optimiser as that pair of functions, `init` and `update`, so that one
# loop serves them all.


# %%
def descend(optimizer, steps):
    w, state = start, optimizer.init(start)
    for _ in range(steps):
        updates, state = optimizer.update(gradient(w), state)
        w = optax.apply_updates(w, updates)
    return w


np.testing.assert_allclose(descend(optax.sgd(0.1, momentum=0.9), 30), momentum(30, 0.1, 0.9))
np.testing.assert_allclose(descend(optax.adam(0.1), 30), adam(30, 0.1))

# %% [markdown]
# **L-BFGS** goes further. From how the gradient changed over its last few steps it estimates the
# curvature itself, diagonal valleys included, and it searches along each direction for a good
# step. So it has no rate to tune, but it needs exact gradients.

# %%
problem = gf.Problem(x, y, model=lambda w, x: x @ w, init=start)
optimizers = {
    "plain": gf.sgd(0.1),
    "best momentum": optax.sgd(best_rate, momentum=best_beta),
    "Adam": optax.adam(0.1),
    "L-BFGS": optax.lbfgs(),
}
race = gf.compare(problem, optimizers, steps=1500)
print(race)
gf.plot.convergence(race)
plt.show()

needed = {row["name"]: row["steps_to_optimum"] for row in race.to_records()}
assert needed["L-BFGS"] < needed["best momentum"]
assert needed["plain"] is None
assert race.excess["best momentum"].max() > 10 * race.excess["best momentum"][0]

# %% [markdown]
# The pale bands are the slopes that the Hessian predicts. The best momentum is best only in the
# long run: it starts by swinging far up the valley's walls.
#
# ## Minibatches
#
# A gradient is a mean over the rows. With many rows, a random few give nearly the same mean for
# far less work. This is *stochastic* gradient descent. Shuffle the rows, and deal them out in
# batches. One pass through them all is an **epoch**.

# %%
income, food = gf.datasets.engel()
z = (income - income.mean()) / income.std()


@jax.jit
def batch_gradient(w, z, food):
    return jax.grad(lambda w: jnp.mean((w[0] + w[1] * z - food) ** 2))(w)


w, random = jnp.zeros(2), np.random.RandomState(0)
for epoch in range(8):
    for rows in random.permutation(len(z)).reshape(-1, 5):
        w = w - 0.05 * batch_gradient(w, z[rows], food[rows])
    print(f"epoch {epoch}: slope {w[1]:.1f}")
print(f"exact:   slope {np.polyfit(z, food, 1)[0]:.1f}")

# %% [markdown]
# It is roughly there within an epoch, but never settles. At the optimum the *whole* gradient is
# zero, but each batch's is not, so every step is a random kick. The run hovers at a **noise
# floor**, whose height depends on the rate. A *schedule* gives us both: a large rate to travel,
# and a small one to settle.

# %%
engel = gf.Problem(z, food)
schedule = optax.exponential_decay(0.05, transition_steps=30_000, decay_rate=1e-4)
optimizers = {"0.05": gf.sgd(0.05), "0.001": gf.sgd(0.001), "falling": optax.sgd(schedule)}
noisy = gf.compare(engel, optimizers, steps=30_000, batch_size=5)
gf.plot.convergence(noisy)
plt.show()

floors = {name: np.median(excess[-20:]) for name, excess in noisy.excess.items()}
assert floors["falling"] < floors["0.001"] / 10 < floors["0.05"]

# %% [markdown]
# ## Exercises
#
# **6.1** RMSProp is Adam without the momentum or the correction. It keeps 0.9 of the old average
# of squares, and divides the gradient by the root of the new one. Return the new `w` and the new
# average.


# %%
def rmsprop_step(w, square, grads, rate):
    return None


check("6.1", rmsprop_step)

# %% [markdown]
# **6.2** gradfit counts steps, and leaves no row out of an epoch. How many steps make this many
# epochs?


# %%
def steps_for(rows, batch_size, epochs):
    return None


check("6.2", steps_for)
