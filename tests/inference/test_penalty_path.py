"""`penalty_path`."""

import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model

import gradfit as gf
from tests.helpers import normalize_whitespace


def test_lasso_path_matches_scikit_learn():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    strengths = [2, 200, 2000]
    path = gf.penalty_path(gf.Problem(x, y), gf.penalties.lasso, strengths)
    assert sorted(path.fits) == strengths
    for strength in strengths:
        reference = linear_model.Lasso(strength / 2, tol=1e-14, max_iter=10**6).fit(x, y)
        assert_allclose(path.fits[strength].params["slope"], reference.coef_, rtol=1e-7)
    assert "lasso(2000) on slope" in normalize_whitespace(path)


def test_penalty_instance_in_place_of_factory_is_rejected(line_problem):
    with pytest.raises(TypeError, match="function of the strength"):
        gf.penalty_path(line_problem, gf.penalties.lasso(1), [1])
