"""`check_gradient` on specific mistakes and inputs. The corpus is in `test_gradient_corpus`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gradfit as gf

X, Y = gf.datasets.plane()
ZERO_PARAMS = {"intercept": 0, "slope": np.zeros(2)}


def compute_mse(params):
    return jnp.mean((X @ params["slope"] + params["intercept"] - Y) ** 2)


def compute_mse_gradient(params):
    residuals = X @ params["slope"] + params["intercept"] - Y
    return {"intercept": 2 * residuals.mean(), "slope": 2 * X.T @ residuals / len(Y)}


def list_mistakes(check):
    return [(mistake.leaf, mistake.kind) for mistake in check.mistakes]


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (0.5, "The 2 from the square is missing"),
        (100, "a sum where the loss takes a mean: divide by 100"),
        (50, "divide by 100. The 2 from the square"),
        (100 / 99, "n − 1"),
        (-0.5, "sign is flipped as well"),
        (7, "Look for a constant"),
    ],
)
def test_factor_message_names_probable_cause(factor, message):
    def compute_scaled_gradient(params):
        gradient = compute_mse_gradient(params)
        return {**gradient, "slope": factor * gradient["slope"]}

    check = gf.check_gradient(compute_mse, compute_scaled_gradient, ZERO_PARAMS)
    assert list_mistakes(check) == [("slope", "factor")]
    assert message in check.mistakes[0].message


def test_factor_message_omits_square_when_function_has_none():
    check = gf.check_gradient(lambda w: jnp.sin(w).sum(), lambda w: np.cos(w) / 2, np.ones(3))
    assert list_mistakes(check) == [("params", "factor")]
    assert "square" not in repr(check)


STRUCTURE_CASES = {
    "omitted_leaf": (lambda g: {"slope": g["slope"]}, [("intercept", "missing")]),
    "none": (lambda g: None, [("intercept", "missing"), ("slope", "missing")]),
    "extra_axis": (lambda g: {**g, "slope": g["slope"][:, None]}, [("slope", "shape")]),
    "swapped_leaves": (
        lambda g: {"intercept": g["slope"], "slope": g["intercept"]},
        [("intercept", "swapped")],
    ),
    "tuple_for_dict": (lambda g: tuple(g.values()), [("params", "shape")]),
    "extra_leaf": (lambda g: {**g, "bias": 0.0}, [("params", "shape")]),
    "list_for_array": (lambda g: {**g, "slope": list(g["slope"])}, []),
}


@pytest.mark.parametrize(("transform", "expected"), STRUCTURE_CASES.values(), ids=STRUCTURE_CASES)
def test_tree_structure_mistakes_are_classified(transform, expected):
    check = gf.check_gradient(
        compute_mse, lambda params: transform(compute_mse_gradient(params)), ZERO_PARAMS
    )
    assert list_mistakes(check) == expected


def test_nonsquare_transpose_is_detected_in_named_tuple_with_static_leaf():
    class Params(NamedTuple):
        label: str
        w: np.ndarray

    check = gf.check_gradient(
        lambda p: jnp.sum(p.w**3), lambda p: (None, 3 * p.w.T**2), Params("a", np.ones((3, 2)))
    )
    assert list_mistakes(check) == [("w", "transposed")]


@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_tolerance_is_relative_to_each_entry(magnitude):
    scales = magnitude * np.array([1e9, 1e-9])
    check = gf.check_gradient(lambda w: scales @ w**2, lambda w: scales * w * [2, 2.01], np.ones(2))
    assert list_mistakes(check) == [("params", "wrong")]
    assert "params[1]" in repr(check)
    assert "params[0]" not in repr(check)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_correct_gradient_passes_at_optimum_and_at_nonsmooth_point(dtype):
    problem = gf.Problem(X.astype(dtype), Y.astype(dtype))
    gf.testing.assert_gradient(problem.objective, compute_mse_gradient, gf.solve(problem).params)
    gf.testing.assert_gradient(lambda w: jnp.abs(w).sum(), jnp.sign, np.zeros(3, dtype))
    gf.testing.assert_gradient(
        jnp.linalg.norm, lambda w: w / max(np.linalg.norm(w), 1e-30), np.zeros(3, dtype)
    )


def test_value_outside_subdifferential_is_rejected():
    assert not gf.check_gradient(jnp.abs, lambda w: np.sign(w) if w else 50.0, 0.0).ok


def test_one_incorrect_entry_is_located_among_ten_thousand(rng):
    x, y = rng.randn(40, 100), rng.randn(40, 100)

    def compute_objective(w):
        return jnp.sum((jnp.tanh(x @ w) - y) ** 2)

    def compute_gradient(w, entry_factor=1):
        hidden = np.tanh(x @ w)
        gradient = x.T @ (2 * (hidden - y) * (1 - hidden**2))
        gradient[17, 83] *= entry_factor
        return gradient

    w = rng.randn(100, 100) / 10
    assert gf.check_gradient(compute_objective, compute_gradient, w).ok
    scaled_check = gf.check_gradient(compute_objective, lambda w: compute_gradient(w, 1.01), w)
    assert "params[17, 83]" in repr(scaled_check)
    stopped_check = gf.check_gradient(
        lambda w: compute_objective(w.at[17, 83].set(jax.lax.stop_gradient(w[17, 83]))), None, w
    )
    assert list_mistakes(stopped_check) == [("params", "autodiff")]
    assert "params[17, 83]" in repr(stopped_check)


def test_finite_differences_detect_incorrect_autodiff():
    cube = jax.custom_vjp(lambda w: w**3)
    cube.defvjp(lambda w: (w**3, w), lambda w, cotangent: (cotangent * w**2,))
    for gradient in (lambda w: 3 * w**2, None):
        assert list_mistakes(gf.check_gradient(cube, gradient, 1.0)) == [("params", "autodiff")]
    both_incorrect = gf.check_gradient(cube, lambda w: w**2, 1.0)
    assert list_mistakes(both_incorrect) == [("params", "factor")]
    assert "Autodiff is wrong here too" in both_incorrect.mistakes[0].message


def test_autodiff_is_checked_when_gradient_is_none():
    assert gf.check_gradient(compute_mse, None, ZERO_PARAMS).ok
    check = gf.check_gradient(jnp.linalg.norm, None, np.zeros(2))
    assert list_mistakes(check) == [("params", "not_finite")]


def test_jitted_closure_over_numpy_array_is_unaffected():
    data = np.array([0.1, 0.2, 0.3])
    objective = jax.jit(lambda w: jnp.sum((w - data) ** 2))
    expected = objective(np.float32(1))
    gf.testing.assert_gradient(objective, lambda w: 2 * np.sum(w - data), np.float32(1))
    assert objective(np.float32(1)) == expected


def test_gradient_may_be_a_pandas_series():
    frame = pd.DataFrame(np.eye(3))
    assert gf.check_gradient(lambda w: w @ w, lambda w: 2 * frame.T @ w, np.ones(3)).ok


def test_message_names_mismatched_keys():
    check = gf.check_gradient(lambda p: p["w"] ** 2, lambda p: {"dw": 2 * p["w"]}, {"w": 1.0})
    assert "'dw' in place of 'w'" in check.mistakes[0].message


def test_python_branches_and_argument_mutation_are_supported():
    def compute_gradient(w, scale):
        w *= 2 * scale if w[0] > 0 else -2 * scale
        scale[...] = 0
        return w

    w, scale = np.array([0.5, 1.0]), np.array([3.0])
    gf.testing.assert_gradient(
        lambda w, scale: scale[0] * (w @ w if w[0] > 0 else -w @ w), compute_gradient, w, scale
    )
    assert (w.tolist(), scale.tolist()) == ([0.5, 1], [3])


def test_taylor_remainder_is_second_order_only_for_correct_gradient():
    taylor = gf.check_gradient(
        compute_mse, lambda params: {**compute_mse_gradient(params), "intercept": 0.0}, ZERO_PARAMS
    ).taylor
    for remainders, expected_order, indices in (
        (taylor.autodiff, 2, slice(6)),
        (taylor.manual, 1, slice(8, None)),
    ):
        order = np.polyfit(np.log(taylor.step[indices]), np.log(remainders[indices]), 1)[0]
        assert order == pytest.approx(expected_order, abs=0.02)


@pytest.mark.parametrize(
    ("fn", "params", "message"),
    [
        (lambda w: w**2, np.ones(2), "must return one number"),
        (jnp.log, -1.0, "inside its domain"),
        (jnp.sin, np.nan, "finite"),
        (lambda w, x: w * x, 1.0, "cannot be called with 1 argument"),
    ],
)
def test_invalid_arguments_are_rejected(fn, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.check_gradient(fn, lambda w: w, params)
