"""Predictions with more columns than y, class labels, and predictions that all rows share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model

import gradfit as gf

_rng = np.random.default_rng(0)
X = _rng.normal(size=(90, 2))
Y = X @ [1, 2] + _rng.normal(size=90)
LABELS = (X @ _rng.normal(size=(2, 3)) + _rng.gumbel(size=(90, 3))).argmax(axis=1)
ZEROS = {"intercept": np.zeros(3), "slope": np.zeros((2, 3))}
CROSS_ENTROPIES = {
    "builtin": gf.losses.softmax,
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "index": lambda z, y: -jax.nn.log_softmax(z)[jnp.arange(len(y)), y],
    "one_hot": lambda z, y: -(jax.nn.one_hot(y.astype(int), 3) * jax.nn.log_softmax(z)).sum(axis=1),
}


@pytest.fixture(params=CROSS_ENTROPIES.values(), ids=CROSS_ENTROPIES)
def cross_entropy(request):
    return request.param


def test_cross_entropy_matches_scikit_learn(cross_entropy):
    fit = gf.solve(gf.Problem(X, LABELS, loss=cross_entropy, penalty=gf.penalties.ridge(0.05)))
    expected = linear_model.LogisticRegression(alpha=2 * 0.05 * 90, solver="newton-cg", tol=1e-12)
    expected.fit(X, LABELS)
    assert_allclose(fit.params["slope"].T, expected.coef_, atol=1e-8)
    assert_allclose(fit.params["intercept"], expected.intercept_, atol=1e-8)
    log_likelihood = expected.predict_log_proba(X[:1])[0, LABELS[0]]
    assert fit.loss_on(X[:1], LABELS[:1]) == pytest.approx(-log_likelihood)
    with pytest.raises(ValueError, match="from 0 to 2"):
        fit.loss_on(X[:1], [3])


@pytest.mark.parametrize("labels", [LABELS + 1, LABELS - 1], ids=["from_1", "negative"])
def test_label_out_of_range_is_rejected(cross_entropy, labels):
    if cross_entropy is CROSS_ENTROPIES["one_hot"] and labels.min() < 0:
        assert gf.Problem(X, labels, loss=cross_entropy, init=ZEROS)  # it masks those rows
        return
    with pytest.raises(ValueError, match="from 0"):
        gf.Problem(X, labels, loss=cross_entropy, init=ZEROS)


def test_loss_may_shift_its_own_labels():
    loss = CROSS_ENTROPIES["index"]
    problem = gf.Problem(X, LABELS + 1, loss=lambda z, y: loss(z, y - 1), init=ZEROS)
    assert problem.objective(ZEROS) == pytest.approx(np.log(3))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (LABELS + 1, "no row has the label 0"),
        (LABELS / 2, "whole number"),
        (np.eye(3)[LABELS], "argmax"),
        (np.array(["a", "b", "c"])[LABELS], "return_inverse"),
    ],
)
def test_invalid_softmax_labels_are_rejected(labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.Problem(X, labels, loss=gf.losses.softmax)


def test_softmax_descends_in_minibatches_with_validation_that_lacks_a_class():
    problem, is_held_out = gf.Problem(X, LABELS, loss=gf.losses.softmax), LABELS == 0
    validation = X[is_held_out], LABELS[is_held_out]
    run = gf.fit(problem, optax.adam(0.02), steps=300, batch_size=30, validation=validation)
    assert run.loss == pytest.approx(gf.solve(problem).loss, rel=0.01)
    assert run.history.validation_loss[-1] == pytest.approx(run.loss_on(*validation))
    points = gf.plot.residuals(run, output=2).collections[0].get_offsets().data
    assert_allclose(points[:, 1], jax.nn.softmax(run.predict(X))[:, 2] - (LABELS == 2))


def test_softmax_on_separable_class_has_no_optimum():
    with pytest.warns(gf.ConvergenceWarning, match="separable"):
        gf.solve(gf.Problem(*datasets.load_iris(return_X_y=True), loss=gf.losses.softmax))


def test_softmax_with_lasso_meets_the_optimality_conditions():
    problem = gf.Problem(X * [1, 50] + 9, LABELS, loss=gf.losses.softmax)
    params = gf.solve(problem.replace(penalty=gf.penalties.lasso(0.05))).params
    gradient, slope = jax.grad(problem.objective)(params), params["slope"]
    assert (slope == 0).any()
    assert_allclose(gradient["slope"][slope != 0], -0.05 * np.sign(slope[slope != 0]), rtol=1e-6)
    assert np.abs(gradient["slope"]).max() <= 0.05 + 1e-7


def test_check_loss_takes_labels():
    gf.testing.assert_loss(gf.losses.softmax)
    gf.testing.assert_loss(CROSS_ENTROPIES["optax"], X[:9], LABELS[:9] % 2)


def test_several_quantiles_match_separate_fits():
    levels = np.array([0.13, 0.51, 0.87])

    def loss(predictions, y):
        return jnp.maximum(
            levels * (y[:, None] - predictions), (levels - 1) * (y[:, None] - predictions)
        )

    slopes = [
        gf.solve(gf.Problem(X, Y, loss=gf.losses.quantile(q))).params["slope"] for q in levels
    ]
    assert_allclose(gf.solve(gf.Problem(X, Y, loss=loss, init=ZEROS)).params["slope"].T, slopes)


@pytest.mark.parametrize(("row_count", "column_count"), [(9, 1), (3, 3), (9, 3)])
def test_accidental_broadcast_is_rejected(row_count, column_count):
    arguments = {"model": lambda w, x: x @ w, "init": np.zeros((2, column_count))}
    with pytest.raises((ValueError, TypeError), match="broadcast"):
        gf.Problem(X[:row_count], Y[:row_count], loss=lambda p, y: (p - y) ** 2, **arguments)


@pytest.mark.parametrize("scale_shape", [(), (1,), (4,)])
def test_shared_prediction_takes_weights_and_minibatches(scale_shape):
    def loss(predictions, y):
        log_scale = predictions["log_scale"][(0,) * len(scale_shape)]
        return log_scale + ((y - predictions["mean"]) / jnp.exp(log_scale)) ** 2 / 2

    problem = gf.Problem(
        X,
        Y,
        model=lambda p, x: {"mean": x @ p["w"], "log_scale": jnp.full(scale_shape, p["s"])},
        loss=loss,
        init={"w": np.zeros(2), "s": 0.0},
    )
    fit = gf.solve(problem.replace(weights=np.arange(90) < 50))
    slopes, (squares,), *_ = np.linalg.lstsq(X[:50], Y[:50])
    assert_allclose([*fit.params["w"], fit.params["s"]], [*slopes, np.log(squares / 50) / 2])
    assert fit.predict(X[:4])["log_scale"].shape == scale_shape
    assert fit.loss_on(X[:50], Y[:50]) == pytest.approx(fit.loss)
    run = gf.fit(problem, optax.adam(0.01), steps=900, batch_size=4)
    assert run.loss == pytest.approx(gf.solve(problem).loss, abs=0.02)
