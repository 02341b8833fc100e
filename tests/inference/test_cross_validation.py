"""`penalty_path(cv=)`, against scikit-learn and against loops of `solve`."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model, model_selection

import gradfit as gf

X, Y = datasets.load_diabetes(return_X_y=True, scaled=False)
STRENGTHS = np.geomspace(0.01, 300, 8)
SPLITTERS = {
    "count": 5,
    "shuffled": model_selection.KFold(4, shuffle=True, random_state=0),
    "time_series": model_selection.TimeSeriesSplit(3),
    "pairs": list(model_selection.ShuffleSplit(3, random_state=0).split(X)),
}


@pytest.mark.parametrize("cv", SPLITTERS.values(), ids=SPLITTERS)
def test_lasso_matches_scikit_learn(cv):
    path = gf.penalty_path(gf.Problem(X, Y), gf.penalties.lasso, STRENGTHS, cv=cv)
    expected = linear_model.LassoCV(alphas=STRENGTHS / 2, cv=cv, tol=1e-13, max_iter=10**6)
    losses = expected.fit(X, Y).mse_path_[::-1]
    assert_allclose([path.validation_loss[s] for s in STRENGTHS], losses.mean(axis=1), rtol=1e-8)
    assert path.best_strength == pytest.approx(2 * expected.alpha_)
    assert_allclose(path.best_fit.params["slope"], expected.coef_, rtol=1e-6)
    best = losses[losses.mean(axis=1).argmin()]
    limit = best.mean() + best.std(ddof=1) / np.sqrt(len(best))
    assert path.one_stderr_strength == STRENGTHS[losses.mean(axis=1) <= limit].max()


def penalize_differences(strength):
    return lambda params: strength * jnp.sum(jnp.diff(params["slope"]) ** 2)


_rng = np.random.default_rng(0)
_x = _rng.normal(size=(60, 4))
_y = _x @ [1, 0, -2, 0] + _rng.normal(size=60)
_own_model = {"model": lambda p, x: x @ p["slope"] + x[:, 0], "init": {"slope": np.zeros(4)}}
LOOP_CASES = {
    "ridge_sum": ({"loss": gf.losses.sse}, gf.penalties.ridge),
    "weights": ({"weights": _rng.integers(0, 3, 60)}, gf.penalties.lasso),
    "sigma": ({"sigma": _rng.uniform(0.5, 2, 60)}, gf.penalties.ridge),
    "offsets": ({"x": _x * [1, 1e-3, 1e3, 1] + 1e6, "y": _y + 1e7}, gf.penalties.lasso),
    "two_outputs": (
        {"y": np.column_stack([_y, _x[:, 1]])},
        lambda s: gf.penalties.elastic_net(s, s),
    ),
    "own_model": (_own_model, gf.penalties.lasso),
    "wide": ({"x": np.hstack([_x, _rng.normal(size=(60, 90))])}, gf.penalties.lasso),
    "duplicate": ({"x": _x[:, [0, 2, 2]]}, gf.penalties.lasso),
    "rare_dummy": ({"x": np.column_stack([_x, np.arange(60) < 3])}, gf.penalties.ridge),
    "penalized_intercept": ({"y": _y + 5}, lambda s: gf.penalties.ridge(s, skip=())),
    "bounds": ({"bounds": {"slope": (0, None)}}, gf.penalties.ridge),
    "huber": ({"loss": gf.losses.huber()}, gf.penalties.lasso),
    "own_penalty": ({}, penalize_differences),
    "root_mean": ({"loss": lambda p, y: jnp.sqrt(jnp.mean((p - y) ** 2))}, gf.penalties.ridge),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("arguments", "make_penalty"), LOOP_CASES.values(), ids=LOOP_CASES)
def test_validation_loss_matches_loop_of_solve(arguments, make_penalty):
    arguments, strengths = {"x": _x, "y": _y, **arguments}, [0.3, 2.0, 0.03]
    path = gf.penalty_path(problem := gf.Problem(**arguments), make_penalty, strengths, cv=3)

    def select_rows(rows):
        names = {"x", "y", "weights", "sigma"} & arguments.keys()
        return problem.replace(**{name: arguments[name][rows] for name in names})

    for strength in strengths:
        penalty = make_penalty(strength)
        losses = [
            select_rows(test).objective(
                gf.solve(select_rows(train).replace(penalty=penalty)).params
            )
            for train, test in model_selection.KFold(3).split(_x)
        ]
        assert path.validation_loss[strength] == pytest.approx(np.mean(losses), rel=1e-6)
        cold = gf.solve(problem.replace(penalty=penalty))
        assert path.fits[strength].loss == pytest.approx(cold.loss, rel=1e-8)


def test_folds_of_sorted_labels_are_stratified():
    x, labels = datasets.load_wine(return_X_y=True)
    problem = gf.Problem(x[:, :3], labels[::-1], loss=gf.losses.softmax)
    actual, expected = (
        gf.penalty_path(problem, gf.penalties.ridge, [0.1], cv=cv).validation_loss
        for cv in (2, model_selection.StratifiedKFold(2))
    )
    assert actual == expected


def test_unconverged_folds_give_one_warning():
    problem = gf.Problem(
        np.arange(12), [0, 0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 1], loss=gf.losses.logistic
    )
    cv = [(np.r_[:4, 8:12], np.r_[4:8]), (np.r_[2:10], np.r_[0, 11])]
    with pytest.warns(gf.ConvergenceWarning, match="1 of 4 fits.*fold 0.*separable") as caught:
        gf.penalty_path(problem, gf.penalties.ridge, [0, 1], cv=cv)
    assert len(caught) == 1


def test_nonzero_counts_only_penalized_parameters():
    def make_own_lasso(strength):
        return lambda params: strength * jnp.abs(params["slope"]).sum()

    for make_penalty in (gf.penalties.lasso, make_own_lasso):
        records = gf.penalty_path(gf.Problem(X, Y), make_penalty, [0, 1e5]).to_records()
        assert [record["nonzero"] for record in records] == [10, 0]


def test_unread_fit_keeps_its_penalty_and_survives_pickling():
    factor = 1.0
    path = gf.penalty_path(
        gf.Problem(X, Y), lambda s: lambda p: factor * s * jnp.sum(p["slope"] ** 2), [1, 1e4], cv=2
    )
    factor = 0.0
    builtin = gf.penalty_path(gf.Problem(X, Y), gf.penalties.ridge, [1, 1e4], cv=2)
    assert path.fits[1e4].loss == pytest.approx(pickle.loads(pickle.dumps(builtin)).fits[1e4].loss)


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (1, "from 2 to the 442 rows"),
        (0.2, "a number of folds"),
        ([], "no folds"),
        ([([0, 1], [442])], "validation rows of fold 0"),
        ([([0, 1], [1, 2])], "validates on row 1"),
    ],
)
def test_invalid_cv_is_rejected(cv, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.penalty_path(gf.Problem(X, Y), gf.penalties.ridge, [1], cv=cv)


def test_plot_draws_validation_loss_and_chosen_strengths():
    path = gf.penalty_path(gf.Problem(X, Y), gf.penalties.lasso, STRENGTHS, cv=5)
    curve, best, simplest = gf.plot.cross_validation(path).lines
    assert dict(curve.get_xydata()) == path.validation_loss
    assert (best.get_xdata()[0], simplest.get_xdata()[0]) == (
        path.best_strength,
        path.one_stderr_strength,
    )
    with pytest.raises(ValueError, match="Pass cv"):
        gf.plot.cross_validation(gf.penalty_path(gf.Problem(X, Y), gf.penalties.lasso, [1]))


def test_own_binary_loss_gets_stratified_folds_and_an_absent_class_is_named():
    labels = np.arange(60) >= 40
    actual, expected = (
        gf.penalty_path(gf.Problem(_x, labels, loss=loss), gf.penalties.ridge, [1], cv=3)
        for loss in (lambda z, y: jnp.logaddexp(0, z) - y * z, gf.losses.logistic)
    )
    assert actual.validation_loss == pytest.approx(expected.validation_loss)
    with pytest.raises(ValueError, match="fold 2 has no training row of class 1"):
        gf.penalty_path(expected.problem, gf.penalties.ridge, [1], cv=model_selection.KFold(3))
