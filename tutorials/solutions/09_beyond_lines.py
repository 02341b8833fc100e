"""Solutions to lesson 9."""

import gradfit as gf
from gradfit.course import check


def saturating(params, x):
    return params["top"] * x / (params["half"] + x)


print(gf.solve(gf.Problem(*gf.datasets.engel(), model=saturating, init={"top": 3e3, "half": 3e3})))


def network_size(features, hidden_units):
    # Each hidden unit has a weight for each feature and a bias. So has the output, for each unit.
    return (features + 1) * hidden_units + hidden_units + 1


check("9.1", saturating)
check("9.2", network_size)
