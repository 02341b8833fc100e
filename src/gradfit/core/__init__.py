"""Regression as optimisation in plain JAX: an objective, a step, a loop and the exact answer.

Read `objective`, `sgd`, `descent` and `normal_equations`, in that order. They import only JAX and
optax, and `gradfit.fit` runs this code. The rest of the package validates its input and analyses
its output.

>>> import jax.numpy as jnp
>>> from gradfit.core.descent import descend
>>> from gradfit.core.normal_equations import solve_least_squares
>>> from gradfit.core.objective import Data, Objective
>>> from gradfit.core.sgd import sgd
>>> data = Data(x=jnp.array([0.0, 1.0, 2.0]), y=jnp.array([1.0, 3.0, 5.0]))
>>> objective = Objective(model=lambda w, x: w[0] + w[1] * x, loss=lambda p, y: (p - y) ** 2)
>>> history = descend(lambda w: objective(w, data), sgd(0.2), jnp.zeros(2), steps=200)
>>> history.params[-1].round(6).tolist()
[1.0, 2.0]
>>> solve_least_squares(data.x[:, None], data.y).round(6).tolist()
[1.0, 2.0]
"""
