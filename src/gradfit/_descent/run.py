"""Run one descent on a traced problem, without any warning."""

from dataclasses import replace
from functools import partial

import numpy as np
import optax

from gradfit._descent import objectives
from gradfit._descent.adapters import adapt_optimizer
from gradfit._descent.driver import generate_history_rows
from gradfit._descent.history import (
    GRAD_NORM,
    LOSS,
    PARAMS,
    HistoryRecorder,
    validate_history_size,
)
from gradfit._descent.minibatches import Minibatches
from gradfit._descent.options import FitOptions
from gradfit._descent.standardization import (
    get_transform,
    transform_bounds,
    transform_data,
    transform_objective,
)
from gradfit._descent.status import evaluate_status
from gradfit._problem_rows import replace_rows, validate_new_rows
from gradfit._progress import show_progress
from gradfit._solvers.faults import build_start_error
from gradfit._traced_problem import TracedProblem
from gradfit._tracing.flat_objective import AutodiffObjective
from gradfit.results import Fit, Trajectory

_BATCH_REQUIREMENT = "minibatches need"


def run_descent(
    traced: TracedProblem,
    optimizer: optax.GradientTransformation,
    options: FitOptions,
    label: str = "fit",
    validation: TracedProblem | None = None,
) -> Fit:
    """Descend with these options. `validation` is the result of `trace_validation_rows`."""
    layout, dtype = traced.layout, traced.problem.dtype
    if options.record_every and options.tol is None:
        validate_history_size(options.steps // options.record_every, layout.size, dtype)
    transform, batches = get_transform(traced, options.standardize), _make_batches(traced, options)
    adapted = adapt_optimizer(optimizer, traced, options.standardize)
    start = transform.transform(traced.initial_params)
    if bounds := transform_bounds(traced, options.standardize, dtype):
        start = bounds.snap(start.astype(dtype))
    stride = options.record_every or (batches.batches_per_epoch if batches else 1)
    pass_count = 1 + (options.steps // stride if batches else options.steps)
    whole = objectives.select_objective(traced, options.standardize, dtype, pass_count)
    if batches:
        function = transform_objective(traced.get_objective(dtype, by_row=True), transform, layout)
        objective = AutodiffObjective(function, batches.describe_batch(), layout, dtype)
        chunks = generate_history_rows(
            objective, adapted, start, options.steps, batches=batches, bounds=bounds
        )
    else:
        chunks = generate_history_rows(
            whole, adapted, start, options.steps, tol=options.tol, bounds=bounds
        )

    evaluate_rows = partial(objectives.evaluate_rows, whole, bounds) if batches else None
    recorder = HistoryRecorder(stride, not options.record_every, options.tol, evaluate_rows)
    with show_progress(options.steps, options.progress, label) as advance_progress:
        for index, chunk in enumerate(chunks):
            recorder.add_rows(chunk)
            advance_progress(len(chunk) - (index == 0))
            if recorder.is_finished:
                break
    steps, rows = recorder.build_history()
    if not np.isfinite(rows[0, LOSS]):
        raise build_start_error(traced, traced.initial_params, rows[0, LOSS])

    def convert_to_params(coordinates: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            params = transform.inverse_transform(coordinates).astype(dtype, copy=False)
        return traced.bounds.round_inwards(dtype).snap(params) if bounds else params

    vectors = convert_to_params(rows[:, PARAMS])
    vectors[0] = traced.initial_params
    if recorder.failed_at is None and rows[-1, LOSS] <= rows[0, LOSS]:
        traced.verify_weights_at(vectors[-1])
        if batches:
            traced.require_reduction(_BATCH_REQUIREMENT, vectors[-1])
    validation_loss = (
        None if validation is None else objectives.evaluate_path(validation, vectors)[:, LOSS]
    )
    kind = "minibatch " if batches else "compressed " if objectives.is_compressed(whole) else ""
    return Fit(
        traced,
        Trajectory(
            steps, vectors, rows[:, LOSS], rows[:, GRAD_NORM], validation_loss, traced.parameters
        ),
        f"{'standardized ' * options.standardize}{kind}descent",
        evaluate_status,
        optimizer,
        dict(vars(options)),
        failed_at=None if recorder.failed_at is None else convert_to_params(recorder.failed_at),
        _validation=validation and validation.problem,
    )


def rerun_descent(fit: Fit, optimizer: optax.GradientTransformation, **changes: object) -> Fit:
    """Repeat a run on its own trace, with another optimiser or other options."""
    options = replace(FitOptions.from_mapping(fit.options), validation=None, **changes)
    return run_descent(fit._traced, optimizer, options, "trial")


def trace_validation_rows(traced: TracedProblem, options: FitOptions) -> TracedProblem | None:
    """Return the same model and loss on the validation rows, without weights or penalty."""
    if options.validation is None:
        return None
    traced.problem._require_rows("validation needs")
    try:
        x, y = validate_new_rows(traced.problem, *options.validation)
        problem = replace_rows(traced.problem, x=x, y=y, weights=None, sigma=None, penalty=None)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in validation, {error}") from error
    return TracedProblem.from_new_problem(problem)


def _make_batches(traced: TracedProblem, options: FitOptions) -> Minibatches | None:
    if options.batch_size is None:
        return None
    reduction = traced.require_reduction(_BATCH_REQUIREMENT)
    if options.batch_size >= len(traced.data.x):
        return None
    data = transform_data(traced.data, get_transform(traced, options.standardize))
    return Minibatches(data, options.batch_size, options.seed, reduction, traced.problem.dtype)
