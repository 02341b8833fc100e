"""The bundled datasets."""

import pytest
import statsmodels.api as sm
from numpy.testing import assert_array_equal

import gradfit as gf


@pytest.mark.parametrize(
    ("name", "target_column"),
    [("longley", "TOTEMP"), ("stackloss", "STACKLOSS"), ("engel", "foodexp")],
)
def test_dataset_matches_statsmodels(name, target_column):
    x, y = getattr(gf.datasets, name)()
    expected = getattr(sm.datasets, name).load_pandas().data
    assert_array_equal(y, expected[target_column])
    assert_array_equal(x, expected.drop(columns=target_column).to_numpy().squeeze())
