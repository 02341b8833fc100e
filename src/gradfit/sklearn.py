"""gradfit as a scikit-learn estimator. The `sklearn` extra installs what it needs."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_log_loss_score
from sklearn.utils.validation import check_is_fitted, validate_data

import gradfit as gf
from gradfit import _estimator_state
from gradfit._exceptions import issue_warning
from gradfit._formatting import format_list, get_function_name
from gradfit._labels import count_classes, make_linear_init
from gradfit._loss_declarations import apply_inverse_link
from gradfit._parameters import ParameterSpec
from gradfit._scope import open_call_scope
from gradfit._solvers.restarts import find_minimum
from gradfit._solvers.solve import build_fit
from gradfit._traced_problem import trace_problem
from gradfit._validation.arguments import validate_boolean
from gradfit._validation.constraints import BoundsArgument, list_fixed_names, read_bounds
from gradfit.core.objective import Loss, Penalty
from gradfit.losses import ParameterizedLoss
from gradfit.penalties import Shrinkage


class ConvergenceWarning(gf.ConvergenceWarning, exceptions.ConvergenceWarning):
    """The estimator's warning. A filter for either gradfit's class or scikit-learn's matches it."""


class LinearRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Minimise `loss(intercept + X @ slope, y) + penalty(params)`, for any loss and penalty.

    A pickled estimator opens in every later version of gradfit.

    Args:
        loss: A function `loss(predictions, targets)`.
        penalty: A function of `{"intercept", "slope"}`, such as `penalties.lasso(0.1)`.
        optimizer: An optax optimiser to descend with. With None, `solve` finds the optimum.
        steps: How many updates the optimiser makes.
        fit_intercept: With False, the intercept is zero.
        standardize: As in `fit`. It applies only with an optimiser.
        positive: Whether to keep every slope at 0 or above.
        bounds: As in `Problem`, such as `{"slope[income]": (0, 1)}`. `positive` narrows them.
        fixed: The names of the parameters that stay at `init`.
        init: The initial `{"intercept", "slope"}`, with the slopes in the shape of `coef_.T`. One
            that is left out starts at zero.

    Attributes:
        coef_: The slopes, of shape `(features,)` or `(targets, features)`.
        intercept_: A number, or one for each target.
        history_: The `Trajectory` of the fit. It does not hold the training data.

    >>> model = LinearRegression(loss=gf.losses.mae).fit([[0], [1], [2], [3], [4]], [1, 3, 5, 7, 0])
    >>> model.coef_.round(9).tolist()
    [2.0]
    """

    def __init__(
        self,
        loss: Loss = gf.losses.mse,
        penalty: Penalty | None = None,
        optimizer: optax.GradientTransformation | None = None,
        steps: int = 1000,
        fit_intercept: bool = True,
        standardize: bool = False,
        positive: bool = False,
        bounds: BoundsArgument | None = None,
        fixed: Sequence[str] | None = None,
        init: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.loss, self.penalty, self.optimizer = loss, penalty, optimizer
        self.steps, self.fit_intercept, self.standardize = steps, fit_intercept, standardize
        self.positive, self.bounds, self.fixed, self.init = positive, bounds, fixed, init

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. A run that ends short of the optimum issues a `ConvergenceWarning`.

        Args:
            X: The features, of shape `(rows, features)`.
            y: The targets, of shape `(rows,)` or `(rows, targets)`.
            sample_weight: One weight for each row.

        Returns:
            This estimator.
        """
        features, targets = validate_data(self, X, y, multi_output=True, y_numeric=True)  # pyright: ignore[reportArgumentType]
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(features), sample_weight)
        options: dict[str, Any] = {
            "loss": self.loss,
            "penalty": self.penalty,
            "weights": sample_weight,
        }
        options["feature_names"] = getattr(self, "feature_names_in_", None)
        zeros = gf.models.linear_init(features, targets)
        if self.loss is gf.losses.softmax:
            zeros = make_linear_init(np.asarray(features), count_classes(np.asarray(targets)))
        constraints = self._build_constraints(zeros, options["feature_names"])
        result = self._minimize(gf.Problem(features, targets, **options, **constraints))
        params: Any = result.history._parameters.unflatten(result.history.vectors[-1].copy())
        self.coef_ = params["slope"].T
        self.intercept_ = params["intercept"][()] if self.fit_intercept else 0.0
        self.history_ = result.history
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict on the scale of y.

        Args:
            X: The features, of shape `(rows, features)`.

        Returns:
            `intercept_ + X @ coef_.T`, as rates for `losses.poisson` and as probabilities for
            `losses.logistic` and `losses.softmax`.
        """
        check_is_fitted(self)
        features = np.asarray(validate_data(self, X, reset=False))  # pyright: ignore[reportArgumentType]
        return apply_inverse_link(self.loss, features @ self.coef_.T + self.intercept_)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions. 1 is perfect, and 0 is no better than a constant.

        Args:
            X: The features, of shape `(rows, features)`.
            y: The targets.
            sample_weight: One weight for each row.

        Returns:
            R², or for `losses.softmax` the fraction of the log loss that is explained.
        """
        if self.loss is not gf.losses.softmax:
            return float(super().score(X, y, sample_weight))
        probabilities, labels = self.predict(X), np.arange(len(self.coef_))
        return float(
            d2_log_loss_score(y, probabilities, sample_weight=sample_weight, labels=labels)
        )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """List the arguments.

        Args:
            deep: Whether to add the constants of a built-in loss or penalty, such as
                `loss__delta` and `penalty__strength`.

        Returns:
            The values, by name.
        """
        params = super().get_params(deep)
        for owner in ("loss", "penalty") if deep else ():
            if isinstance(function := params[owner], ParameterizedLoss | Shrinkage):
                params |= {f"{owner}__{k}": value for k, value in function.get_constants().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change some arguments. A loss or a penalty is immutable, so it is replaced by a copy.

        Args:
            **params: Any of the names that `get_params` lists.

        Returns:
            This estimator.
        """
        constants = {}
        for key in list(params):
            owner, _, name = key.partition("__")
            function = params.get(owner, getattr(self, owner, None))
            if name and owner in ("loss", "penalty") and not hasattr(function, "set_params"):
                constants[owner, name] = params.pop(key)
        for (owner, name), value in constants.items():
            params[owner] = _replace_constant(
                params.get(owner, getattr(self, owner)), owner, name, value
            )
        return super().set_params(**params)

    @open_call_scope
    def _minimize(self, problem: gf.Problem) -> gf.Fit:
        if self.optimizer is None:
            traced = trace_problem(problem)
            solved = find_minimum(traced)
            result, warning = build_fit(traced, solved)
            if solved.singular_warning is not None:
                issue_warning(solved.singular_warning)
        else:
            result = gf.fit(problem, self.optimizer, steps=self.steps, standardize=self.standardize)
            message = (
                f"the optimiser is short of the optimum after {self.steps:,} steps. Try "
                "standardize=True, more steps, or optimizer=None for the exact answer."
            )
            warning = None
            if result.status == "stopped":
                warning = gf.ConvergenceWarning(
                    message, reason="unconfirmed", step=self.steps, loss=result.loss
                )
        if warning is not None:
            issue_warning(ConvergenceWarning(**vars(warning)))
        return result

    def _build_constraints(
        self, zeros: dict[str, np.ndarray], feature_names: Sequence[str] | None
    ) -> dict[str, Any]:
        """Return the `init`, `bounds` and `fixed` of the problem."""
        fixed, init = list_fixed_names(self.fixed), dict(self.init or {})
        is_positive, bounds, start = validate_boolean(self.positive, "positive"), None, zeros
        if is_positive or self.bounds is not None:
            names = None if feature_names is None else tuple(feature_names)
            parameters = ParameterSpec(zeros, 1, names)
            layout, box = parameters.layout, read_bounds(parameters, self.bounds)
            if is_positive:
                box.lower[layout.slices["slope"]] = box.lower[layout.slices["slope"]].clip(0)
            start = cast(
                "dict[str, np.ndarray]", layout.unflatten(box.project(layout.flatten(zeros)))
            )
            bounds = jax.tree.map(lambda *pair: pair, *map(layout.unflatten, box))
        if not validate_boolean(self.fit_intercept, "fit_intercept"):
            fixed, init["intercept"] = (*fixed, "intercept"), zeros["intercept"]
            bounds = bounds and {"slope": bounds["slope"]}
        return {"init": start | init, "bounds": bounds, "fixed": fixed}

    def __getstate__(self) -> dict[str, Any]:
        return _estimator_state.encode_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_estimator_state.decode_state(state))


def _replace_constant(function: object, owner: str, name: str, value: float) -> object:
    if not isinstance(function, ParameterizedLoss | Shrinkage):
        example = "losses.huber()" if owner == "loss" else "penalties.ridge(1)"
        raise ValueError(
            f"{owner}__{name} needs a built-in {owner} that has a constant, such as {example}, but "
            f"{owner} is {get_function_name(function)}. Or search over a list of {owner} values."
        )
    if name not in (constants := function.get_constants()):
        names = format_list([f"{owner}__{constant}" for constant in constants])
        raise ValueError(f"the {owner} {function} has no constant {name!r}. It has {names}.")
    return function.replace_constant(name, value)


_through_origin = gf.models.linear  # a pickle of format 1 names it, in a part that is discarded
