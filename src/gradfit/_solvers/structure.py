"""What is proved about a problem: which forms its model, loss and penalty have."""

from collections.abc import Callable
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import jax
import numpy as np

from gradfit import _sharding
from gradfit._dtypes import get_epsilon, get_widest_float
from gradfit._loss_declarations import get_declaration
from gradfit._traced_problem import TracedProblem, cache_on_problem
from gradfit._tracing import forms
from gradfit._tracing.analysis import FunctionProperties, analyze_jaxpr
from gradfit._tracing.convexity import prove_convexity
from gradfit._tracing.flat_objective import ElasticNet
from gradfit._tracing.forms import PiecewiseForm, QuadraticForm
from gradfit._tracing.jaxprs import get_shape
from gradfit._tracing.row_analysis import Reduction
from gradfit._tracing.traced_function import (
    Program,
    TracedFunction,
    are_constants_equal,
    bind_first_argument,
    to_abstract,
)
from gradfit._tracing.traced_objective import RowwiseModel, is_builtin
from gradfit.core.objective import reduce_loss
from gradfit.penalties import Shrinkage

type _Reader[F] = Callable[..., F | None]

# For each program and reader, the last function that was read and its form.
_residual_forms: WeakKeyDictionary[Program, dict[object, tuple[list[_sharding.Array], object]]] = (
    WeakKeyDictionary()
)


class _DataLoss(NamedTuple):
    """The loss on the problem's data is `function(predictions, *arguments)`."""

    function: TracedFunction
    arguments: tuple[object, ...]


def analyze_model(traced: TracedProblem) -> FunctionProperties:
    return analyze_jaxpr(_get_model(traced).program)


def analyze_loss(traced: TracedProblem) -> FunctionProperties:
    return analyze_jaxpr((_get_residual_loss(traced) or _get_data_loss(traced).function).program)


@cache_on_problem
def get_prediction_shape(traced: TracedProblem) -> tuple[int, ...] | None:
    """Return None unless the predictions are one array, with a row for each row of the data."""
    shape = getattr(traced.widest_traces.model.all_rows.output, "shape", ())
    return (len(traced.data.x), *shape[1:]) if shape[:1] == (len(traced.problem.x),) else None


def has_matching_targets(traced: TracedProblem) -> bool:
    """Return whether the predictions and y are single arrays of one shape."""
    y = traced.data.y
    return not isinstance(y, dict) and y.shape == get_prediction_shape(traced)


def has_separable_loss(traced: TracedProblem) -> bool:
    """Return whether the predictions are one array, and the loss has a term for each element."""
    shape = get_prediction_shape(traced)
    return shape is not None and analyze_loss(traced).is_separable


@cache_on_problem
def is_linear_model(traced: TracedProblem) -> bool:
    """Return whether the predictions are one array that is affine in the parameters."""
    return get_prediction_shape(traced) is not None and analyze_model(traced).is_polynomial(1)


@cache_on_problem
def has_custom_derivative(traced: TracedProblem) -> bool:
    """Return whether autodiff may differ from the derivative of the objective's values."""
    functions = traced.widest_traces.functions
    return any(function.program.has_custom_derivative for function in functions)


@cache_on_problem
def get_squared_error(traced: TracedProblem) -> QuadraticForm | None:
    """Return the loss as a weighted sum of squares of the predictions, if it is one."""
    if get_prediction_shape(traced) is None:
        return None
    if (residual_loss := _get_residual_loss(traced)) is None:
        function, arguments = _get_data_loss(traced)
        form = forms.read_quadratic_form(function, get_prediction_origin(traced), *arguments)
    elif form := _read_residual_form(forms.read_quadratic_form, residual_loss):
        y, scales = (
            _sharding.view_as_numpy(cast("jax.Array", traced.data.y)),
            get_row_scales(traced),
        )
        total = float(scales.sum()) * len(y) / len(scales)
        scales = scales.reshape(-1, *[1] * (y.ndim - 1))
        center = y + form.center if form.center.any() else y
        form = QuadraticForm(center, scales * form.weights, total * form.constant)
    return form if form is not None and form.weights.any() else None


@cache_on_problem
def get_loss_pieces(traced: TracedProblem) -> PiecewiseForm | None:
    """Return the breakpoints of the loss: of one row, if it depends only on the residual."""
    if (residual_loss := _get_residual_loss(traced)) is not None:
        return _read_residual_form(forms.read_piecewise_form, residual_loss)
    if get_prediction_shape(traced) is None or _sharding.is_resident(traced.data):
        return None
    function, arguments = _get_data_loss(traced)
    return forms.read_piecewise_form(function, get_prediction_origin(traced), *arguments)


def has_hinge_loss(traced: TracedProblem) -> bool:
    """Return whether the loss is convex and piecewise linear in each prediction, with a kink."""
    # A degree is an upper bound. On one row, it costs nothing to see whether squares are absent.
    max_degree = 1 if _get_residual_loss(traced) is None else 2
    pieces = get_loss_pieces(traced) if analyze_loss(traced).degree <= max_degree else None
    if pieces is None or pieces.left_curvatures.any() or pieces.right_curvatures.any():
        return False
    return bool(pieces.is_convex_at_breakpoints and pieces.slope_jumps.any())


def has_known_kink(traced: TracedProblem) -> bool:
    """Return whether there is a lasso or a hinge loss, whose minimum usually lies on a kink."""
    penalty = get_elastic_net(traced)
    return (penalty is not None and bool(penalty.l1.any())) or has_hinge_loss(traced)


def expand_loss_pieces(traced: TracedProblem) -> PiecewiseForm:
    """Return `get_loss_pieces` with a column for every prediction."""
    pieces = get_loss_pieces(traced)
    assert pieces is not None
    if _get_residual_loss(traced) is None:
        return pieces
    y = get_prediction_origin(traced).reshape(len(traced.data.x), -1)
    scales = np.broadcast_to(get_row_scales(traced), len(y))[:, None]

    def scale_by_row(array: np.ndarray) -> np.ndarray:
        return (array[:, None] * scales).reshape(len(array), -1)

    return pieces._replace(
        breakpoints=(pieces.breakpoints[:, None] + y).reshape(len(pieces.breakpoints), -1),
        left_slopes=scale_by_row(pieces.left_slopes),
        slope_jumps=scale_by_row(pieces.slope_jumps),
        origin_value=pieces.origin_value * float(scales.sum()),
    )


@cache_on_problem
def get_elastic_net(traced: TracedProblem) -> ElasticNet | None:
    """Return the penalty as a lasso plus a ridge, if it is one. No penalty has zero strengths."""
    penalty, layout = traced.problem._functions.penalty, traced.layout
    zeros, function = np.zeros(layout.size), traced.widest_traces.penalty
    if function is None:
        return ElasticNet(zeros, zeros)
    if isinstance(penalty, Shrinkage) and is_builtin(penalty):  # its fields are the coefficients
        return read_shrinkage(traced, penalty)

    is_quadratic = analyze_jaxpr(function.program).degree <= 2
    form = forms.read_piecewise_form(function, zeros) if is_quadratic else None
    if form is None or len(form.breakpoints) > 1 or not form.is_convex_at_breakpoints:
        return None
    l1, l2 = form.slope_jumps[0] / 2, form.right_curvatures[0] / 2
    tolerance = forms.ROUNDING_ULPS * get_epsilon()
    is_symmetric = (abs(form.left_slopes[0] + l1) <= tolerance * (l1 + l2 * get_epsilon())) & (
        abs(form.left_curvatures[0] / 2 - l2) <= tolerance * l2
    )
    return ElasticNet(l1, l2, form.origin_value) if is_symmetric.all() else None


def read_shrinkage(traced: TracedProblem, penalty: Shrinkage) -> ElasticNet:
    paths = [path for path, _ in jax.tree.leaves_with_path(traced.parameters.fitted_init)]
    is_covered = np.repeat([penalty.covers(path) for path in paths], traced.layout.sizes)
    return ElasticNet(penalty.l1 * is_covered, penalty.l2 * is_covered)


def find_restricted(traced: TracedProblem) -> np.ndarray:
    """Return which parameters have a penalty or a bound, and so need a coordinate of their own."""
    penalty = get_elastic_net(traced)
    return traced.bounds.is_bounded | (penalty is not None and penalty.strengths > 0)


@cache_on_problem
def is_convex(traced: TracedProblem) -> bool:
    """Return whether the objective is proved convex. If not, it may be convex or not."""
    penalty = traced.widest_traces.penalty
    if traced.problem._has_rows and not is_linear_model(traced):
        return False
    if penalty is not None and get_elastic_net(traced) is None and not prove_convexity(penalty):
        return False
    if declaration := get_declaration(traced.problem.loss):
        return declaration.is_convex
    function, arguments = _get_data_loss(traced)
    if get_squared_error(traced) is not None or prove_convexity(function, *arguments):
        return True
    pieces = get_loss_pieces(traced) if analyze_loss(traced).degree <= 2 else None
    return pieces is not None and pieces.is_convex_at_breakpoints


@cache_on_problem
def is_locally_regular(traced: TracedProblem) -> bool:
    """Return whether derivatives at a point describe the objective around it.

    That holds if it is convex, or smooth apart from a lasso. A jump, a concave kink or a custom
    derivative can hide a lower point from them.
    """
    if has_custom_derivative(traced):
        return False
    if is_convex(traced):
        return True
    penalty = traced.widest_traces.penalty
    is_other_penalty = penalty is not None and get_elastic_net(traced) is None
    if analyze_model(traced).is_piecewise or (
        penalty and is_other_penalty and analyze_jaxpr(penalty.program).is_piecewise
    ):
        return False
    if not analyze_loss(traced).is_piecewise:
        return True
    pieces = get_loss_pieces(traced)
    return pieces is not None and pieces.is_smooth


def is_smooth(traced: TracedProblem) -> bool:
    """Return whether the gradient is proved continuous. A convex objective may have kinks."""
    functions = traced.widest_traces.functions
    is_branch_free = not any(analyze_jaxpr(f.program).is_piecewise for f in functions)
    return is_locally_regular(traced) and (
        is_branch_free or not (is_convex(traced) or has_known_kink(traced))
    )


def may_have_jump(traced: TracedProblem) -> bool:
    """Return False if the objective is regular, or branches only by abs, max and min."""
    if is_locally_regular(traced):
        return False
    functions = traced.widest_traces.functions
    return any(analyze_jaxpr(function.program).may_have_jump for function in functions)


def get_prediction_origin(traced: TracedProblem) -> np.ndarray:
    """Return the targets if they have the shape of the predictions, and else zeros."""
    y, shape = traced.data.y, get_prediction_shape(traced)
    assert shape is not None
    if isinstance(y, dict) or y.shape != shape:
        return _sharding.shard_like(np.zeros(shape, get_widest_float()), traced.data.x)
    return _sharding.view_as_numpy(y, _sharding.get_widest_float_for(y))


@cache_on_problem
def get_reduction(traced: TracedProblem) -> Reduction | None:
    """Return the proved reduction of the loss over rows."""
    return traced.widest_traces.loss.analyze_rows(0).reduction


def is_sum_over_rows(traced: TracedProblem) -> bool:
    """Return whether the loss is Σ `get_row_scales` × each row's own loss."""
    return traced.data.sample_weights is not None or get_reduction(traced) is not None


def get_row_scales(traced: TracedProblem) -> np.ndarray:
    """Return each row's factor in the loss, or one factor for all rows."""
    if (weights := traced.data.sample_weights) is not None:
        return _sharding.view_as_numpy(weights)
    return np.array([1 / len(traced.data.x) if get_reduction(traced) is Reduction.MEAN else 1.0])


def uses_features_as_design(traced: TracedProblem) -> bool:
    """Return whether the design matrix is x itself, and need not be built."""
    return traced.problem._uses_linear_model and not isinstance(traced.data.y, dict)


def _get_model(traced: TracedProblem) -> TracedFunction:
    model = traced.widest_traces.model
    return model.all_rows if traced.has_all_rows else model.one_row or model.all_rows


@cache_on_problem
def _get_data_loss(traced: TracedProblem) -> _DataLoss:
    (model, loss, _), (x, y, weights) = traced.widest_traces, traced.data
    if weights is None or loss.one_row is None:
        return _DataLoss(loss.all_rows, (y,))
    leaves, structure = jax.tree.flatten(model.all_rows.output)
    predictions = (
        structure.unflatten(
            jax.ShapeDtypeStruct((len(x), *shape), leaf.dtype)
            for leaf, shape in zip(leaves, RowwiseModel.from_traces(model).row_shapes, strict=True)
        )
        if any(model.is_shared)
        else to_abstract(model.all_rows.output, row_count=len(x))
    )
    arguments = to_abstract((y, weights), get_widest_float())
    function = bind_first_argument(reduce_loss, loss.one_row, predictions, *arguments)
    return _DataLoss(function, (y, weights))


@cache_on_problem
def _get_residual_loss(traced: TracedProblem) -> TracedFunction | None:
    """Return the loss of one row, if every row's is the same function of its residuals."""
    one_row = traced.widest_traces.loss.one_row
    if one_row is None or not has_matching_targets(traced):
        return None
    is_uniform = analyze_jaxpr(one_row.program).is_function_of_residual and is_sum_over_rows(traced)
    return one_row if is_uniform else None


def _read_residual_form[F](read: _Reader[F], loss: TracedFunction) -> F | None:
    """Read a one-row loss at a target of zero. That needs no data, so it is cached across calls."""
    cache = _residual_forms.setdefault(loss.program, {})
    constants, form = cache.get(read, (None, None))
    if constants is None or not all(
        map(are_constants_equal, constants, loss.constants, strict=True)
    ):
        zeros = np.zeros(get_shape(loss.program.jaxpr.invars[-1]))
        cache[read] = loss.constants, (form := read(loss, zeros, zeros))
    return cast("F | None", form)
