# %% [markdown]
# # 8. Can a fit be too good?
#
# So far a lower loss has always been better. But we want to predict *new* rows, and a flexible
# model can lower its loss by memorising the noise in the old ones. This lesson makes that happen,
# and then tries three ways to hold a model back.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradfit as gf
from gradfit.course import check

# %% [markdown]
# ## Overfitting
#
# We generate the data, so that we know the truth: only the first three features matter. The rest
# are noise, and there are nearly as many features as training rows. All are on one scale, which
# the penalties below rely on.

# %%
random = np.random.RandomState(1)
truth = np.append([3.0, -2.0, 1.5], np.zeros(27))
rows = random.randn(240, len(truth))
targets = rows @ truth + 1.5 * random.randn(len(rows))
x, y, validation = rows[:40], targets[:40], (rows[40:], targets[40:])


def mse(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


counts = range(1, len(truth) + 1)
fits = [jnp.linalg.lstsq(x[:, :k], y)[0] for k in counts]
training = [mse(w, x[:, : len(w)], y) for w in fits]
held_out = [mse(w, validation[0][:, : len(w)], validation[1]) for w in fits]

plt.semilogy(counts, training, label="training")
plt.semilogy(counts, held_out, "--", label="validation")
plt.gca().set(xlabel="features used", ylabel="mean squared error")
plt.legend()
plt.show()

assert np.all(np.diff(training) < 0)
assert held_out[-1] > 2 * min(held_out)

# %% [markdown]
# Every added feature lowers the training loss, even one that is pure noise. The loss on
# *validation* rows, which the fit never saw, tells the truth. That gap is **overfitting**. With
# real data we would not know which features to drop.
#
# ## Ridge
#
# Fitting noise takes large slopes that nearly cancel. So charge for them: add $s \sum_j w_j^2$ to
# the loss. This **ridge** penalty adds $s$ to the diagonal of the normal equation, which also
# lifts the flattest directions of the valley.


# %%
def ridge(strength):
    return jnp.linalg.solve(x.T @ x / len(y) + strength * jnp.eye(x.shape[1]), x.T @ y / len(y))


for strength in (0, 0.1, 10):
    w = ridge(strength)
    print(f"strength {strength:4}: training {mse(w, x, y):5.2f}, new {mse(w, *validation):5.2f}")

assert mse(ridge(0.1), *validation) < min(mse(ridge(s), *validation) for s in (0, 10))

# %% [markdown]
# Too little and the model fits noise. Too much and it ignores the signal as well.
#
# ## Lasso
#
# The ridge's pull, $2 s w$, fades as $w$ nears zero, so it never gets there. The **lasso**, $s
# \sum_j |w_j|$, pulls with the same force $s$ all the way. A feature whose gradient is weaker than
# that is held at *exactly* zero. So the lasso chooses features. A *path* shows the optimum at each
# strength.

# %%
problem = gf.Problem(x, y, model=lambda w, x: x @ w, init=np.zeros(len(truth)))
strengths = np.geomspace(0.003, 10, 20)
paths = {
    "ridge": gf.penalty_path(problem, gf.penalties.ridge, strengths),
    "lasso": gf.penalty_path(problem, gf.penalties.lasso, strengths),
}
np.testing.assert_allclose(paths["ridge"].fits[strengths[5]].params, ridge(strengths[5]))

_, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained", sharey=True)
for panel, (name, path) in zip(panels, paths.items(), strict=True):
    gf.plot.penalty_path(path, panel).set_title(name)
plt.show()

# %% [markdown]
# The training loss cannot choose the strength, since it always prefers none. Choose it on the
# validation rows. The winner's score there is then a little flattering, so a careful study keeps a
# third set of rows for the final figure.

# %%
chosen = {}
for name, path in paths.items():
    chosen[name] = min(path.fits.values(), key=lambda fit: fit.loss_on(*validation))
    kept, score = np.count_nonzero(chosen[name].params), chosen[name].loss_on(*validation)
    print(f"{chosen[name].problem.penalty}: validation loss {score:.2f}, {kept} features")

assert np.all(chosen["lasso"].params[:3] != 0)
assert np.count_nonzero(chosen["lasso"].params) < np.count_nonzero(chosen["ridge"].params)

# %% [markdown]
# The lasso wins here because the truth really is sparse. Where many features each matter a little,
# the ridge tends to. `penalties.elastic_net` is the two together. In a model with an intercept,
# gradfit leaves that unpenalised.
#
# ## Why plain descent gives no zeros
#
# We can differentiate the lasso and descend on it. But near zero its gradient is $+s$ on one side
# and $-s$ on the other. A step of fixed size jumps over zero, and the next jumps back.

# %%
lasso = chosen["lasso"]
descent = gf.fit(lasso.problem, gf.sgd(0.02), steps=400)
print(f"zeros: solve {np.sum(lasso.params == 0)}, descent {np.sum(descent.params == 0)}")
assert np.all(descent.params != 0)

dropped = int(np.flatnonzero(lasso.params == 0)[0])
gf.plot.params(descent, params=[dropped])
plt.show()

# %% [markdown]
# The cure is to treat the two parts apart. Take a gradient step on the squared error alone. Then
# apply the penalty's pull, but let it *stop at zero*. This is **proximal** gradient descent.

# %%
strength = lasso.problem.penalty.l1


@jax.jit
def proximal_step(w, rate=0.1):
    w = w - rate * jax.grad(mse)(w, x, y)
    return w - jnp.clip(w, -rate * strength, rate * strength)


w = problem.init
for _ in range(1000):
    w = proximal_step(w)

np.testing.assert_array_equal(w == 0, lasso.params == 0)
np.testing.assert_allclose(w, lasso.params, atol=1e-6)

# %% [markdown]
# ## Early stopping
#
# Lesson 4 showed that descent settles the steep directions first, and the flat ones last. The flat
# ones are those that the data say least about, and so are the most swayed by noise. Stopping early
# leaves them near zero, much as a ridge does, with no penalty at all.

# %%
run = gf.fit(problem, gf.sgd(0.02), steps=2000, validation=validation)
gf.plot.convergence(run).set(xscale="symlog", xlim=0)
plt.show()

assert run.history.validation_loss.min() < 0.9 * run.history.validation_loss[-1]

# %% [markdown]
# ## Exercises
#
# **8.1** The last line of `proximal_step` is called *soft thresholding*. Write it another way,
# with `jnp.sign` and `jnp.maximum`.


# %%
def soft_threshold(w, threshold):
    return None


check("8.1", soft_threshold)

# %% [markdown]
# **8.2** Return the step at which a run's validation loss was least, for `run.at(step)`. The run
# may not have recorded every step.


# %%
def best_step(run):
    return None


check("8.2", best_step)
