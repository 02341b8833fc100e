"""The problem that `Problem.from_function` returns."""

from functools import cached_property
from typing import Any

import jax

from gradfit import _dtypes, _pytree
from gradfit._formatting import format_list, get_function_name
from gradfit._parameters import ParameterSpec
from gradfit._pytree import Params
from gradfit._tracing.traced_function import to_abstract
from gradfit._tracing.traced_objective import trace_and_explain
from gradfit._validation import outputs
from gradfit._validation.arguments import validate_function
from gradfit.core.objective import Loss, Objective
from gradfit.problem import Problem


class FunctionProblem(Problem):
    """A bare objective, as the `loss` of a model that returns its parameters, on one unused row."""

    _has_rows = False

    def __init__(self, objective: Loss, init: Params, **options: Any) -> None:
        validate_function(objective, "objective", "objective(params)", 1)
        if init is None:
            raise ValueError('init is missing. Pass the starting point, such as {"a": 1.0}.')
        vars(self)["_objective"] = objective
        start = _pytree.convert_params(_pytree.convert_series_to_arrays(init), float, "init")
        spec = ParameterSpec(start)
        numbers = to_abstract(spec.fitted_init, _dtypes.get_widest_float())
        traced = trace_and_explain(
            lambda p: objective(spec.restore_fixed(p)), "the objective", numbers
        )
        outputs.validate_scalar_output(traced.output, "the objective")
        super().__init__([0], [0], model=_return_params, loss=self._apply, init=init, **options)

    def replace(self, **changes: Any) -> Problem:
        kept = {name: vars(self)[name] for name in ("penalty", "bounds", "fixed")}
        arguments = {"objective": vars(self)["_objective"], "init": self._inputs.init, **kept}
        if unknown := [name for name in changes if name not in arguments]:
            raise TypeError(
                f"a problem from Problem.from_function has no {format_list(unknown)}. Its "
                f"arguments are {format_list(list(arguments))}."
            )
        return FunctionProblem(**arguments | changes)

    def _apply(self, predictions: tuple[Params], _targets: object) -> jax.typing.ArrayLike:
        return self._bind_fixed_leaves(vars(self)["_objective"])(*predictions)

    @cached_property
    def _functions(self) -> Objective:
        return super()._functions._replace(model=_return_params)

    def _describe_loss(self) -> str:
        return f"Objective {get_function_name(vars(self)['_objective'])}."

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_objective": vars(self)["_objective"]}


def _return_params(params: Params, _x: object) -> tuple[Params]:
    return (params,)
