"""Read NIST's Statistical Reference Datasets (https://www.itl.nist.gov/div898/strd/).

They are not part of this project. Put the .dat files under ../shared/strd/linear and
../shared/strd/nonlinear, or set GRADFIT_STRD to the parent of those two directories.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

DATA_DIRECTORY = Path(os.environ.get("GRADFIT_STRD", Path(__file__).parents[2] / "shared" / "strd"))
SKIP_REASON = "the NIST StRD files are absent: see tests/nist.py"
HEADER_LINE_COUNT = 60

LINEAR_NAMES = (
    *("Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"),
    *("Wampler1", "Wampler2", "Wampler3", "Wampler4", "Wampler5"),
)


def _evaluate_rational(b, x):
    numerator, denominator = b[: len(b) // 2 + 1], b[len(b) // 2 + 1 :]
    return jnp.polyval(numerator[::-1], x) / (1 + x * jnp.polyval(denominator[::-1], x))


def _evaluate_harmonic(period, cosine, sine, x):
    return cosine * jnp.cos(2 * np.pi * x / period) + sine * jnp.sin(2 * np.pi * x / period)


def _evaluate_gaussian(height, center, width, x):
    return height * jnp.exp(-(((x - center) / width) ** 2))


# A key of several names is a model that those datasets share.
_MODELS_BY_NAMES = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: (
        b[0]
        + _evaluate_harmonic(12, *b[1:3], x)
        + _evaluate_harmonic(*b[3:6], x)
        + _evaluate_harmonic(*b[6:], x)
    ),
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: (
        b[0] * jnp.exp(-b[1] * x) + _evaluate_gaussian(*b[2:5], x) + _evaluate_gaussian(*b[5:], x)
    ),
    "Hahn1 Kirby2 Thurber": _evaluate_rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: jnp.exp(-x[:, None] * b[1::2]) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}
MODELS = {name: model for names, model in _MODELS_BY_NAMES.items() for name in names.split()}
NONLINEAR_NAMES = tuple(sorted(MODELS))


class LinearDataset(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    has_intercept: bool
    certified_params: np.ndarray
    certified_stderr: np.ndarray

    @property
    def model_arguments(self) -> dict[str, object]:
        """The arguments of `gf.Problem`, besides `x` and `y`, that select this dataset's model."""
        return {} if self.has_intercept else {"model": lambda w, x: x @ w, "init": np.zeros(1)}


class NonlinearDataset(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    model: Callable
    starts: list[np.ndarray]
    certified_params: np.ndarray
    certified_stderr: np.ndarray


def _read_file(category, name):
    """Return the header as text, and the data as an array whose first column is y."""
    lines = (DATA_DIRECTORY / category / f"{name}.dat").read_text().splitlines()
    return "\n".join(lines[:HEADER_LINE_COUNT]), np.loadtxt(lines[HEADER_LINE_COUNT:])


def load_linear_dataset(name) -> LinearDataset:
    header, data = _read_file("linear", name)
    matches = re.findall(r"^\s+B(\d+)\s+(\S+)\s+(\S+)\s*$", header, re.MULTILINE)
    indices, params, stderr = np.array(matches, float).T
    x = data[:, 1:]
    if x.shape[1] == 1:
        x = x ** np.arange(1, int(indices[-1]) + 1)
    return LinearDataset(x, data[:, 0], bool(indices[0] == 0), params, stderr)


def load_nonlinear_dataset(name) -> NonlinearDataset:
    header, data = _read_file("nonlinear", name)
    *starts, params, stderr = np.loadtxt(re.findall(r"^\s+b\d+ =(.*)$", header, re.MULTILINE)).T
    y = np.log(data[:, 0]) if name == "Nelson" else data[:, 0]
    return NonlinearDataset(data[:, 1:].squeeze(), y, MODELS[name], starts, params, stderr)


def count_correct_digits(actual, certified):
    """Return the correct significant digits of the least accurate entry, from 0 to 15."""
    error = np.max(np.abs(np.asarray(actual) - certified) / np.abs(certified))
    return float(np.clip(-np.log10(max(error, 1e-15)), 0, 15))
