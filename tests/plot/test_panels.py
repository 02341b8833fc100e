"""`plot.overview`."""

import pandas as pd

import gradfit as gf
from tests.helpers import get_legend_labels


def test_names_are_not_parsed_as_mathtext(tmp_path):
    name = r"_$\broken{ <b>$"
    x, y = gf.datasets.line()
    problem = gf.Problem(pd.Series(x, name=name), pd.Series(y, name=name))
    figure = gf.plot.overview(gf.compare(problem, {name: gf.sgd(1e-4), "b": gf.sgd(1e-5)}, steps=5))
    figure.savefig(tmp_path / "overview.png")  # Parsing `name` as mathtext would raise here.
    assert figure.axes[0].get_xlabel() == name
    assert all(name in get_legend_labels(ax) for ax in figure.axes)
