"""Mistakes that apply to any problem, and the check that a mistake has exactly one valid label."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .problem import choose_option

SAMPLE_POINT_COUNT = 4


@dataclass(frozen=True)
class Mistake:
    """Either a named `derivation_error`, or a `transform` of the correct dict of leaves."""

    name: str
    derivation_error: str | None = None
    transform: Callable = dict


def make_leaf_mistake(name, key, transform):
    return Mistake(f"{name}_{key}", transform=lambda grads: {**grads, key: transform(grads[key])})


def make_scaling_mistake(name, factor):
    return Mistake(name, transform=lambda grads: {k: factor * leaf for k, leaf in grads.items()})


def make_swap_mistake(key, other_key):
    return Mistake(
        f"swapped_{key}_{other_key}",
        transform=lambda grads: {**grads, key: grads[other_key], other_key: grads[key]},
    )


def make_omission_mistake(key):
    return Mistake(f"no_{key}", transform=lambda grads: {k: grads[k] for k in grads if k != key})


def list_applicable_mistakes(rng, problem, family):
    """Return the mistakes of `family` that apply to `problem` and a random leaf of it."""
    shapes, row_count = problem.model.shapes, len(problem.x)
    key = choose_option(rng, list(shapes))
    shape = shapes[key]
    match family:
        case "sign":
            return [
                make_scaling_mistake("negated", -1),
                make_leaf_mistake("negated", key, lambda leaf: -leaf),
            ]
        case "factor" if problem.penalty == "unpenalized":
            mistakes = [
                make_scaling_mistake("halved", 0.5),
                make_leaf_mistake("doubled", key, lambda leaf: 2 * leaf),
            ]
            if not problem.loss.is_mean:
                return [*mistakes, make_scaling_mistake("mean_for_sum", 1 / row_count)]
            return [
                *mistakes,
                make_scaling_mistake("sum_for_mean", row_count),
                make_scaling_mistake("n_minus_one", row_count / (row_count - 1)),
            ]
        case "transposed" if shape == (3, 3):
            return [make_leaf_mistake("transposed", key, lambda leaf: leaf.T)]
        case "swapped":
            return [
                make_swap_mistake(key, other_key)
                for other_key in shapes
                if other_key != key and shapes[other_key] == shape
            ]
        case "missing":
            mistakes = [make_leaf_mistake("zero", key, lambda leaf: leaf - leaf)]
            if problem.layout == "dict" and len(shapes) > 1:
                mistakes += [make_omission_mistake(key)] * 3
            return mistakes
        case "shape" if shape:
            return [
                make_leaf_mistake("summed", key, lambda leaf: leaf.sum(axis=0)),
                make_leaf_mistake("extra_axis", key, lambda leaf: leaf[..., None]),
                make_leaf_mistake("truncated", key, lambda leaf: leaf[:-1]),
            ]
        case "entry" if shape:
            one_hot = np.zeros(shape, np.float32)
            one_hot.flat[rng.integers(one_hot.size)] = 1
            return [
                make_leaf_mistake("one_entry_negated", key, lambda leaf: leaf * (1 - 2 * one_hot)),
                make_leaf_mistake("one_entry_halved", key, lambda leaf: leaf * (1 - one_hot / 2)),
                make_leaf_mistake("one_entry_zeroed", key, lambda leaf: leaf * (1 - one_hot)),
                make_leaf_mistake("reversed", key, lambda leaf: leaf[::-1]),
            ]
    derivation_errors = {
        "model": problem.model.derivation_errors,
        "loss": problem.loss.incorrect_derivatives,
        "rows": ("last_row_omitted", "first_row_omitted", "last_row_only"),
        "penalty": ("no_penalty", "half_penalty", "penalty_subtracted", "penalized_bias"),
    }
    return [Mistake(error, error) for error in derivation_errors.get(family, ())]


def is_scalar_multiple(actual, expected, tolerance):
    factor = np.vdot(expected, actual) / (np.vdot(expected, expected) or 1)
    return np.abs(actual - factor * expected).max() <= tolerance * np.abs(actual).max()


def is_identifiable(rng, problem, mistake, kind):
    """Return whether `mistake` changes the gradient near `problem.point`, and fits only `kind`."""
    style = "loops" if problem.style == "loops" else "numpy"
    correct_gradients, incorrect_gradients = [], []
    for _ in range(SAMPLE_POINT_COUNT):
        params = {
            key: leaf + 0.1 * np.where(leaf == 0, 1, leaf) * rng.uniform(-1, 1, np.shape(leaf))
            for key, leaf in problem.point.items()
        }
        arguments = params, problem.x, problem.y
        correct_gradients.append(problem.compute_gradient(*arguments, "numpy"))
        incorrect_gradients.append(
            mistake.transform(problem.compute_gradient(*arguments, style, mistake.derivation_error))
        )

    is_detectable, noise_threshold = False, 1e-6 * problem.objective_scale
    for key in problem.point:
        expected = np.array([gradient[key] for gradient in correct_gradients])
        magnitude = np.abs(expected).max(axis=0)
        first_gradient = incorrect_gradients[0]
        if key not in first_gradient or np.shape(first_gradient[key]) != expected.shape[1:]:
            is_detectable |= magnitude.max() > noise_threshold
            continue
        actual = np.array([gradient[key] for gradient in incorrect_gradients])
        error = np.abs(actual - expected)
        if np.all(error <= 1e-9 * magnitude):
            continue
        if magnitude.max() < noise_threshold:
            return False
        # Under a piecewise-linear loss, a derivation error can be an exact factor on one piece.
        pairwise_multiples = (
            is_scalar_multiple(actual[[i, j]], expected[[i, j]], 1e-6)
            for i in range(SAMPLE_POINT_COUNT)
            for j in range(i)
        )
        if kind in ("wrong", "swapped", "transposed") and (
            is_scalar_multiple(actual, expected, 0.01) or any(pairwise_multiples)
        ):
            return False
        is_significant = (error > 0.02 * magnitude) & (error > noise_threshold)
        is_detectable |= is_significant.reshape(SAMPLE_POINT_COUNT, -1).any(axis=1).all()
    return is_detectable
