"""The pickled state of the scikit-learn estimator, and its migrations.

From format 2 on, it holds only arrays, plain Python values and gradfit's public names.
"""

import sys
from types import ModuleType
from typing import Any

from gradfit import losses
from gradfit._parameters import ParameterSpec
from gradfit.results import Trajectory

FORMAT_KEY, FORMAT_VERSION = "gradfit_format", 3
_HISTORY_COLUMNS = ("step", "vectors", "loss", "grad_norm", "validation_loss")


def encode_state(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {**attributes, FORMAT_KEY: FORMAT_VERSION}
    if (history := attributes.get("history_")) is not None:
        parameters = history._parameters
        state["history_"] = {
            **{name: getattr(history, name) for name in _HISTORY_COLUMNS},
            "init": parameters.init,
            "feature_names": parameters.feature_names,
            "fixed_leaves": parameters.fixed_leaves,
        }
    return state


def decode_state(state: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(state if FORMAT_KEY in state else _migrate_from_format_1(state))
    if (version := attributes.pop(FORMAT_KEY)) > FORMAT_VERSION:
        raise ValueError(
            f"this estimator was saved in format {version}, but this version of gradfit reads "
            f"formats up to {FORMAT_VERSION}. Upgrade gradfit."
        )
    if version < 3:
        attributes |= {"positive": False, "bounds": None, "fixed": None, "init": None}
    if (history := attributes.get("history_")) is not None:
        feature_axis_count = 1 if "intercept" in history["init"] else None
        parameters = ParameterSpec(
            history["init"],
            feature_axis_count,
            history["feature_names"],
            fixed_leaves=history.get("fixed_leaves", ()),
        )
        attributes["history_"] = Trajectory(
            **{name: history[name] for name in _HISTORY_COLUMNS}, _parameters=parameters
        )
    return attributes


def _migrate_from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a `Trajectory` whose `problem` was a one-row `Problem`, for the names."""
    state = {**state, FORMAT_KEY: 2}
    if "history_" in state:
        history = vars(state["history_"])
        problem = vars(history["problem"])
        state["history_"] = {
            **history,
            "init": problem["_init"],
            "feature_names": problem["feature_names"],
        }
    return state


class _Format1Loss:
    """Unpickles as the `ParameterizedLoss` that replaced it, wherever in a pickle it occurs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = losses.ParameterizedLoss  # pyright: ignore[reportAttributeAccessIssue]
        object.__setattr__(
            self, "__dict__", {"factory": state["formula"], "constant": state["setting"]}
        )


# The names that format 1 refers to. Importing the estimator's class precedes any use of them.
losses.__dict__.update(
    Tuned=_Format1Loss, _huber=losses.huber, _quantile=losses.quantile, _cauchy=losses.cauchy
)
_format_1_arrays = sys.modules["gradfit.boundary.arrays"] = ModuleType("gradfit.boundary.arrays")
vars(_format_1_arrays)["Columns"] = type("Columns", (), {"__new__": lambda *_: None})
