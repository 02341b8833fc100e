import optax
import pytest

import gradfit as gf


@pytest.fixture
def comparison_with_divergence(line_problem):
    optimizers = {"slow": gf.sgd(1e-4), "adam": optax.adam(0.1), "unstable": gf.sgd(1e-3)}
    comparison = gf.compare(line_problem, optimizers, steps=300)
    assert comparison.fits["unstable"].loss > 1e100
    return comparison
