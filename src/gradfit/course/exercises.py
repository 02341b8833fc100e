"""Grade each exercise: compare the answer's value with the expected one and with usual mistakes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradfit as gf

type Answer = Any
"""A learner's function or value, which may be wrong in any way."""


class Grading(NamedTuple):
    actual: object
    expected: object
    hint: str
    mistakes: Mapping[str, object]
    tolerance: float = 1e-4


P, Y = jnp.array([1.0, -2.0, 0.5, 4.0]), jnp.array([0.0, 1.5, 0.25, 2.0])
R = P - Y
X = jnp.array([[1.0, 20.0], [2.0, 10.0], [4.0, 50.0], [7.0, 40.0]])
LINE = {"intercept": 0.5, "slope": -1.0}


def grade_absolute_error(answer: Answer) -> Grading:
    mistakes = {
        "That is the sum. Take the mean.": gf.losses.mae(P, Y) * len(Y),
        "Take the absolute value before the mean, or errors cancel.": abs(R.mean()),
        "Errors of opposite sign cancel. Take their absolute values.": R.mean(),
    }
    return Grading(answer(P, Y), gf.losses.mae(P, Y), "Average |prediction − target|.", mistakes)


def grade_slope_through_origin(answer: Answer) -> Grading:
    x = X[:, 0]
    mistakes = {
        "That slope belongs to a line with an intercept. Do not centre.": np.polyfit(x, Y, 1)[0],
        "That line passes through the means, but does not minimise the squares.": Y.sum() / x.sum(),
    }
    expected = np.linalg.lstsq(x[:, None], Y)[0]
    return Grading(
        answer(x, Y), expected, "Set the derivative of Σ(slope·x − y)² to zero.", mistakes
    )


def grade_ridge_gradient(answer: Answer) -> Grading:
    problem = gf.Problem(X[:, 0], Y, penalty=gf.penalties.ridge(0.3))
    if (actual := answer(LINE, X[:, 0], Y, 0.3)) is None:
        return Grading(None, None, "", {})
    result = gf.check_gradient(problem.objective, lambda p: answer(p, X[:, 0], Y, 0.3), LINE)
    hint = " ".join(mistake.message for mistake in result.mistakes)
    return Grading(actual, jax.grad(problem.objective)(LINE), hint, {})


def grade_central_difference(answer: Answer) -> Grading:
    mistakes = {
        "The two points are 2h apart.": 2 * np.sinh(0.5) / 0.5,
        "That looks only forwards. Look to both sides.": np.expm1(0.5) / 0.5,
    }
    hint = "Divide the rise between w − h and w + h by their distance."
    return Grading(answer(np.exp, 0.0, 0.5), np.sinh(0.5) / 0.5, hint, mistakes)


def grade_step_on_a_pytree(answer: Answer) -> Grading:
    params, grads = {"a": P, "b": [1.0]}, {"a": Y, "b": [2.0]}
    mistakes = {
        "That step goes uphill. Subtract the gradient.": gf.sgd_step(params, grads, -0.1),
        "Multiply the gradient by the rate.": gf.sgd_step(params, grads, 1),
    }
    hint = "Give jax.tree.map both pytrees."
    return Grading(answer(params, grads, 0.1), gf.sgd_step(params, grads, 0.1), hint, mistakes)


def grade_rate_for_the_sum(answer: Answer) -> Grading:
    rows = len(gf.datasets.line()[0])
    mistakes = {"The sum's gradient is larger than the mean's, so the rate must fall.": 1e-4 * rows}
    return Grading(answer, 1e-4 / rows, "How many times the mean is the sum?", mistakes)


def grade_stable_rate(answer: Answer) -> Grading:
    result = gf.curvature(gf.Problem(*gf.datasets.engel()))
    mistakes = {
        "At that rate the steep direction arrives in one step. It is stable up to twice that.": (
            result.max_learning_rate / 2
        ),
        "The largest eigenvalue sets the limit, not the smallest.": 2 / result.eigenvalues[0],
    }
    return Grading(
        answer, result.max_learning_rate, "It is 2 / the top eigenvalue.", mistakes, 1e-2
    )


def grade_original_units(answer: Answer) -> Grading:
    mistakes = {
        "The slope is right. The intercept must move too, since x was centred.": (3.0, 2.0 / 4),
        "The slope is right. Check the sign of the intercept's shift.": (3.0 + 10 * 2 / 4, 2.0 / 4),
    }
    hint = "Expand intercept + slope·(x − mean) / spread."
    return Grading(answer(3.0, 2.0, 10.0, 4.0), (3.0 - 10 * 2 / 4, 2.0 / 4), hint, mistakes)


def grade_r_squared(answer: Answer) -> Grading:
    unexplained, total = R @ R, len(Y) * Y.var()
    mistakes = {
        "That is the share left unexplained. Take it from 1.": unexplained / total,
        "Measure the targets from their mean, not from zero.": 1 - unexplained / (Y @ Y),
    }
    return Grading(
        answer(P, Y), 1 - unexplained / total, "It is 1 − Σr² / Σ(y − mean y)².", mistakes
    )


def grade_weighted_normal_equation(answer: Answer) -> Grading:
    def solve_weighted(weights: jax.Array | None) -> object:
        return gf.normal_equation(gf.Problem(X, Y, weights=weights)).params

    weights, design = jnp.array([1.0, 3, 0.5, 2]), jnp.column_stack([jnp.ones(len(X)), X])
    mistakes = {
        "The weights have had no effect.": solve_weighted(None),
        "The weights are squared. W comes once in XᵀWX, and once in XᵀWy.": solve_weighted(
            weights**2
        ),
    }
    return Grading(
        answer(design, Y, weights), solve_weighted(weights), "Solve XᵀWX θ = XᵀWy.", mistakes
    )


def grade_rmsprop_step(answer: Answer) -> Grading:
    def take_step(decay: float) -> object:
        optimizer = optax.rmsprop(0.1, decay, initial_scale=2.0)
        updates, state = optimizer.update(R, optimizer.init(P))
        return P + np.asarray(updates), jax.tree.leaves(state)

    mistakes = {"The average keeps 0.9 of the old value, and takes 0.1 of the new.": take_step(0.1)}
    hint = "Update the average first. Then divide the gradient by its square root."
    return Grading(answer(P, jnp.full(4, 2.0), R, 0.1), take_step(0.9), hint, mistakes)


def grade_steps_for_epochs(answer: Answer) -> Grading:
    mistakes = {"The last, short batch is a step too.": 10 * (235 // 32)}
    return Grading(answer(235, 32, 10), 10 * 8, "An epoch has one step for each batch.", mistakes)


def grade_asymmetric_cost(answer: Answer) -> Grading:
    mistakes = {
        "The two sides are the wrong way round.": 4 * gf.losses.quantile(0.25)(P, Y),
        "That is the sum. Take the mean.": 4 * len(Y) * gf.losses.quantile(0.75)(P, Y),
    }
    hint = "Use jnp.where or jnp.maximum on the residuals."
    actual = answer(P, Y)
    mean = None if actual is None else jnp.mean(actual)
    return Grading(mean, 4 * gf.losses.quantile(0.75)(P, Y), hint, mistakes)


def grade_safe_root(answer: Answer) -> Grading:
    points = jnp.array([-1.0, 0.0, 4.0])
    actual = None if answer(4.0) is None else jax.vmap(jax.value_and_grad(answer))(points)
    hint = (
        "Give 0 and a gradient of 0 wherever r ≤ 0. A NaN means that the root still sees those "
        "values: give it a safe input with a second where."
    )
    return Grading(actual, ([0, 0, 2], [0, 0, 0.25]), hint, {})


def grade_soft_threshold(answer: Answer) -> Grading:
    mistakes = {
        "Values beyond the threshold must shrink too.": jnp.where(abs(P) > 0.75, P, 0),
        "Small values must stop at zero, and not cross it.": P - 0.75 * jnp.sign(P),
    }
    expected = P - jnp.clip(P, -0.75, 0.75)
    return Grading(
        answer(P, 0.75), expected, "Move each value towards zero, but not past it.", mistakes
    )


def grade_early_stop(answer: Answer) -> Grading:
    x, y = gf.datasets.line()
    validation = x[:50], y[:50] / 2
    run = gf.fit(gf.Problem(x, y), gf.sgd(2e-6), steps=300, record_every=5, validation=validation)
    row = np.argmin(np.asarray(run.history.validation_loss))
    mistakes = {
        "That is the row of the history. Look up its step.": row,
        "That is where the training loss is least.": run.history.step[-1],
    }
    return Grading(answer(run), run.history.step[row], "Use history.validation_loss.", mistakes)


def grade_saturating_curve(answer: Answer) -> Grading:
    x = X[:, 1]
    mistakes = {"Add half to x in the divisor only.": 5 * (x + 30) / x}
    hint = "It is top·x / (half + x)."
    return Grading(answer({"top": 5.0, "half": 30.0}, x), 5 / (1 + 30 / x), hint, mistakes)


def grade_network_size(answer: Answer) -> Grading:
    def count_parameters(inputs: int, hidden: int) -> int:
        params = gf.models.mlp_init(np.ones((1, inputs)), np.ones(1), hidden)
        return sum(map(np.size, jax.tree.leaves(params)))

    mistakes = {
        "The biases are parameters too.": 3 * 5 + 5,
        "The output has a bias.": count_parameters(3, 5) - 1,
    }
    return Grading(
        answer(3, 5), count_parameters(3, 5), "Count each layer's weights and biases.", mistakes
    )


def grade_stable_variance(answer: Answer) -> Grading:
    values = jnp.float32(1e4) + jnp.arange(8, dtype=jnp.float32) / 4
    hint = "Subtract the mean before squaring, or float32 rounds the spread away."
    exact = np.var(np.asarray(values, float))
    return Grading(answer(values), exact, hint, {"Divide by n, not by n − 1.": exact * 8 / 7})


def grade_gram_in_blocks(answer: Answer) -> Grading:
    mistakes = {
        "The last, short block is missing.": X[:3].T @ X[:3],
        "Add the blocks up: this is only the last.": X[3:].T @ X[3:],
    }
    return Grading(
        answer(X, 3), X.T @ X, "Add up block.T @ block over the blocks of rows.", mistakes
    )


_BY_LESSON = (
    (grade_absolute_error, grade_slope_through_origin),
    (grade_ridge_gradient, grade_central_difference),
    (grade_step_on_a_pytree, grade_rate_for_the_sum),
    (grade_stable_rate, grade_original_units),
    (grade_r_squared, grade_weighted_normal_equation),
    (grade_rmsprop_step, grade_steps_for_epochs),
    (grade_asymmetric_cost, grade_safe_root),
    (grade_soft_threshold, grade_early_stop),
    (grade_saturating_curve, grade_network_size),
    (grade_stable_variance, grade_gram_in_blocks),
)
EXERCISES: dict[str, Callable[[Answer], Grading]] = {
    f"{lesson}.{number}": grade
    for lesson, graders in enumerate(_BY_LESSON, 1)
    for number, grade in enumerate(graders, 1)
}
