"""Write the stored estimators of the installed version: `python generate.py OUTPUT_PATH`.

estimators_format_1.pickle was written by gradfit 0.1.0, format 2 by 0.2.0, and format 3 by 0.3.0.
A file is never written again: it stands for what users have saved.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import gradfit as gf
from gradfit.sklearn import LinearRegression

LOSSES = {
    **{name: getattr(gf.losses, name) for name in ("mse", "sse", "mae", "log_cosh")},
    **{name: getattr(gf.losses, name) for name in ("poisson", "logistic")},
    **{name: getattr(gf.losses, name)(0.3) for name in ("huber", "quantile", "cauchy")},
}
PENALTIES = {
    "ridge": gf.penalties.ridge(0.1),
    "lasso": gf.penalties.lasso(0.01, skip=()),
    "elastic_net": gf.penalties.elastic_net(0.01, 0.2),
}


def generate_cases():
    """Yield a name, the estimator's arguments, X and y."""
    rng = np.random.RandomState(0)
    x, y = rng.randn(12, 2), rng.rand(12, 2)
    frame = pd.DataFrame(x, columns=["age", "dose"])
    yield from ((name, {"loss": loss}, x, y[:, 0]) for name, loss in LOSSES.items())
    yield from ((name, {"penalty": penalty}, x, y[:, 0]) for name, penalty in PENALTIES.items())
    yield "frame", {"loss": LOSSES["huber"], "penalty": PENALTIES["lasso"]}, frame, y[:, 0]
    yield "two_outputs", {}, frame, y
    yield "no_intercept", {"fit_intercept": False}, frame, y[:, 0]
    yield "float32", {}, x.astype(np.float32), y[:, 0].astype(np.float32)
    constraints = {
        "positive": True,
        "bounds": {"slope[dose]": (None, 0.01)},
        "fixed": ["intercept"],
    }
    yield "constrained", {**constraints, "init": {"intercept": 0.5}}, frame, y[:, 0]


def describe_estimator(estimator, x):
    """Return everything that a user can read from a fitted estimator, as plain values."""
    history = estimator.history_
    return {
        "arguments": {name: repr(estimator.get_params()[name]) for name in ("penalty", "steps")},
        "loss_value": float(estimator.loss(np.array([0.1, 2.0]), np.array([0.5, 0.25]))),
        "coef": estimator.coef_,
        "intercept": estimator.intercept_,
        "predictions": estimator.predict(x),
        "columns": {name: getattr(history, name) for name in ("step", "loss", "grad_norm")},
        "params": history.params,
        "header": list(history.table().header),
    }


if __name__ == "__main__":
    stored = {}
    for name, arguments, x, y in generate_cases():
        estimator = LinearRegression(**arguments).fit(x, y)
        stored[name] = pickle.dumps(estimator), describe_estimator(estimator, x)
    stored["unfitted"] = pickle.dumps(LinearRegression(loss=LOSSES["quantile"])), None
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
