"""Regression as optimisation: descend, find the exact optimum, and see how far apart they are.

Importing gradfit turns on JAX's float64, unless the environment sets `JAX_ENABLE_X64`. It has no
other global effect.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from gradfit import datasets, losses, models, penalties, testing
from gradfit._checks.boosting import check_loss_derivatives
from gradfit._checks.comparison import GradientCheck
from gradfit._checks.derivatives import check_hessian, check_jacobian, check_vjp
from gradfit._checks.gradient import check_gradient
from gradfit._checks.loss import LossCheck, check_loss
from gradfit._checks.mistakes import Mistake
from gradfit._checks.optimizer import OptimizerCheck, check_optimizer
from gradfit._descent.classical import newton, proximal_gradient
from gradfit._descent.fit import fit
from gradfit._descent.handwritten import make_optimizer
from gradfit._descent.optimizers import sgd
from gradfit._descent.record import record
from gradfit._diagnostics.comparison import Comparison, compare, sweep
from gradfit._diagnostics.curvature import Curvature, curvature
from gradfit._diagnostics.explain import Explanation, explain
from gradfit._diagnostics.findings import Finding
from gradfit._dtypes import enable_float64 as _enable_float64
from gradfit._exceptions import ConvergenceWarning, DivergenceWarning, SingularWarning
from gradfit._inference.estimates import Summary
from gradfit._inference.penalty_path import PenaltyPath, penalty_path
from gradfit._inference.summary import summary
from gradfit._solvers.solve import normal_equation, solve
from gradfit.core.sgd import sgd_step
from gradfit.problem import Problem
from gradfit.results import Fit, Trajectory

if TYPE_CHECKING:
    from gradfit import plot as plot

_enable_float64()


def __getattr__(name: str) -> ModuleType:
    if name in ("plot", "sklearn"):  # loaded on first use, since their imports are slow
        return importlib.import_module(f"gradfit.{name}")
    raise AttributeError(f"module 'gradfit' has no attribute {name!r}")


__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "Curvature",
    "DivergenceWarning",
    "Explanation",
    "Finding",
    "Fit",
    "GradientCheck",
    "LossCheck",
    "Mistake",
    "OptimizerCheck",
    "PenaltyPath",
    "Problem",
    "SingularWarning",
    "Summary",
    "Trajectory",
    "check_gradient",
    "check_hessian",
    "check_jacobian",
    "check_loss",
    "check_loss_derivatives",
    "check_optimizer",
    "check_vjp",
    "compare",
    "curvature",
    "datasets",
    "explain",
    "fit",
    "losses",
    "make_optimizer",
    "models",
    "newton",
    "normal_equation",
    "penalties",
    "penalty_path",
    "proximal_gradient",
    "record",
    "sgd",
    "sgd_step",
    "solve",
    "summary",
    "sweep",
    "testing",
]
