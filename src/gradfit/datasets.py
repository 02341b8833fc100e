"""Small datasets to learn on. Each function returns `x, y` as NumPy arrays.

The generated ones use `RandomState`, whose stream never changes. The real ones are in the public
domain, and their figures are those distributed with statsmodels.
"""

from importlib import resources

import numpy as np

type Dataset = tuple[np.ndarray, np.ndarray]


def line(seed: int = 0) -> Dataset:
    """100 points around y = 1.5x, for x = 0, 1, ..., 99, with noise of standard deviation 15.

    Args:
        seed: For the noise.

    Returns:
        `x` and `y`, each of shape `(100,)`.
    """
    x = np.arange(100)
    return x, 1.5 * x + np.random.RandomState(seed).normal(0, 15, 100)


def plane() -> Dataset:
    """100 points around y = 2x₀ + 3x₁ + 4, with noise of standard deviation 0.1."""
    rng = np.random.RandomState(0)
    x = (rng.random((100, 2)) - 0.5) * 20
    return x, 2 * x[:, 0] + 3 * x[:, 1] + 4 + rng.randn(100) * 0.1


def longley() -> Dataset:
    """US employment from 1947 to 1962, against six strongly correlated economic series.

    Longley, J. W. (1967). An appraisal of least squares programs for the electronic computer from
    the point of view of the user. Journal of the American Statistical Association 62, 819-841.
    """
    return _load_table("longley")


def stackloss() -> Dataset:
    """The ammonia that a plant lost in 21 runs, against three measures of how it was operated.

    Brownlee, K. A. (1965). Statistical Theory and Methodology in Science and Engineering,
    2nd edition. Wiley.
    """
    return _load_table("stackloss")


def engel() -> Dataset:
    """What 235 Belgian households spent on food in a year, against their income, in francs.

    Ernst Engel's data, as used by Koenker, R. and Bassett, G. (1982). Robust tests for
    heteroscedasticity based on regression quantiles. Econometrica 50, 43-61.
    """
    return _load_table("engel")


def feature_names(dataset: str) -> tuple[str, ...] | None:
    """The names of a real dataset's columns, for `Problem(feature_names=...)`.

    Args:
        dataset: The name of a function in this module.

    Returns:
        The names, or None for a generated dataset.

    >>> feature_names("stackloss")
    ('air_flow', 'water_temperature', 'acid_concentration')
    """
    if dataset not in ALL:
        raise ValueError(f"there is no dataset {dataset!r}. Choose from {', '.join(ALL)}.")
    return None if dataset in ("line", "plane") else tuple(_read_lines(dataset)[0].split(",")[:-1])


ALL = {dataset.__name__: dataset for dataset in (line, plane, longley, stackloss, engel)}


def _read_lines(dataset: str) -> list[str]:
    return resources.files("gradfit").joinpath("data", f"{dataset}.csv").read_text().splitlines()


def _load_table(dataset: str) -> Dataset:
    table = np.loadtxt(_read_lines(dataset), delimiter=",", skiprows=1)
    return table[:, :-1].squeeze().copy(), table[:, -1].copy()
