"""Why a run that is descending has not converged: ill-conditioning, or steps that are too short."""

import numpy as np

from gradfit._descent.standardization import get_transform
from gradfit._diagnostics.run_diagnostics import RunDiagnostics
from gradfit._formatting import format_count, format_number, round_down

ILL_CONDITIONED_THRESHOLD = 30
STALLED_MESSAGE = (
    "The optimiser has stopped moving although the gradient is not zero, so more steps will not "
    "help. Look for a schedule that has fallen to zero, or for weight decay, a mask or a "
    "constraint, which move the fixed point away from this objective's optimum."
)


def is_ill_conditioned(run: RunDiagnostics) -> bool:
    return run.spectrum.condition_number > ILL_CONDITIONED_THRESHOLD


def compute_stability_margin(run: RunDiagnostics) -> float | None:
    """Return how many times larger the rate of plain or momentum descent could be."""
    rule, largest = run.rule, run.spectrum.largest
    if rule is None or not run.has_verified_minimum or run.is_kinked:
        return None
    return (
        rule.compute_max_stable_rate(largest) / rule.rate if rule.rate > 0 and largest > 0 else None
    )


def has_stalled(run: RunDiagnostics) -> bool:
    """Return whether a run has stopped moving far from the optimum, as plain descent never does."""
    history = run.fit.history
    if run.rule is not None or run.fit.optimizer is None or len(history) < 10:
        return False
    remaining, traveled = (
        np.linalg.norm(end - run.final_params) for end in (run.optimal_params, run.initial_params)
    )
    has_gradient = history.grad_norm[-1] > 1e-4 * history.grad_norm.max()
    return bool(
        has_gradient and _measure_last_step(run) * run.step_count < 1e-3 * min(remaining, traveled)
    )


def is_rate_the_main_cause(run: RunDiagnostics, is_fixed_by_rate: bool) -> bool:
    """Return whether short steps matter more than the ill-conditioning does."""
    if (margin := compute_stability_margin(run)) is None or run.rule is None:
        progress = 1 - run.compute_excess(run.final_params) / run.compute_excess(run.initial_params)
        return is_fixed_by_rate or not progress > 0.5
    # The direction of most curvature converges first. If even that has not, the rate is too low.
    time_constant = margin * (1 - run.rule.momentum) / 2
    return margin > 10 and (
        time_constant > run.step_count / 3
        or margin > run.spectrum.condition_number
        or is_fixed_by_rate
    )


def predict_remaining_steps(run: RunDiagnostics) -> int | None:
    """For plain descent on least squares, each eigenvector's error shrinks by |1 − ηλ| per step."""
    rule, quadratic = run.rule, run.quadratic
    if rule is None or rule.momentum or quadratic is None or run.uses_minibatches:
        return None
    spectrum, transform = run.spectrum, get_transform(run.traced, run.options.standardize).transform
    if not spectrum.is_complete:
        return None
    errors = transform(run.final_params) - transform(run.optimal_params)
    excesses = spectrum.nonzero_values * (errors @ spectrum.vectors) ** 2 / 2
    products = rule.rate * spectrum.nonzero_values
    if not (products[0] > 0 and products[-1] < 2):
        return None
    log_factors = np.where(
        products < 1, np.log1p(-products), np.log(np.maximum(products - 1, 1e-300))
    )
    # A fit without noise has a minimum of zero, and converges at the level of rounding error.
    allowed = max(run.compute_allowed_excess(quadratic.minimum), 1e-28 * run.initial_loss)
    low, high = 0, 2**100
    while high - low > 1:
        middle = (low + high) // 2
        is_short = excesses @ np.exp(2.0 * middle * log_factors) > allowed
        low, high = (middle, high) if is_short else (low, middle)
    return high


def describe_conditioning(run: RunDiagnostics) -> str:
    spectrum, rule, problem = run.spectrum, run.rule, run.traced.problem
    vectors = spectrum.vectors[:, spectrum.nonzero_values > 0]
    flat, steep = (run.traced.parameters.format_direction(vectors[:, end]) for end in (0, -1))
    subject = (
        "the eigenvalues of the model's 2JᵀJ/n" if run.is_kinked else "the Hessian's eigenvalues"
    )
    message = (
        f"The objective is a long, narrow valley: {subject} run from "
        f"{format_number(spectrum.smallest_positive, 3)}, along {flat}, to "
        f"{format_number(spectrum.largest, 4)}, along {steep}, a condition number of "
        f"{'at least ' * (not spectrum.is_complete)}"
        f"{format_approximately(spectrum.condition_number)}."
    )
    if rule is not None and (margin := compute_stability_margin(run)):
        message += f" The steep direction allows only rates below {format_stable_rate(run)}"
        decay_per_step = rule.rate * spectrum.smallest_positive / (1 - rule.momentum)
        if margin > 1 and decay_per_step < 0.05:
            message += (
                f", and at {format_number(rule.rate)} the flat one needs about "
                f"{format_approximately(np.log(100) / decay_per_step)} steps to shrink its error a "
                "hundredfold"
            )
        message += "."
    elif run.has_rate:
        message += " A step that is stable in the steep direction barely moves along the flat one."
    is_linear = problem._uses_linear_model
    if (
        run.options.standardize
        or run.get_spectrum(True).condition_number > spectrum.condition_number**0.6
    ):
        subject = "features" if is_linear else "parameters' effects"
        alternative = ", or the penalty is far steeper than the loss" * (
            problem.penalty is not None
        )
        return (
            f"{message} The {subject} are strongly correlated{alternative}, "
            "which scaling does not fix."
        )
    cause = "The parameters are on very different scales"
    if is_linear:
        cause = "The features are far from centred, or on different scales"
    standardized = format_approximately(run.get_spectrum(True).condition_number)
    return f"{message} {cause}: standardize=True brings the condition number to {standardized}."


def describe_short_steps(run: RunDiagnostics) -> str:
    if not run.step_count:
        return "No step has been taken from these parameters."
    if run.rule is not None and (margin := compute_stability_margin(run)) is not None:
        rate, limit = format_number(run.rule.rate), format_stable_rate(run)
        if margin < 4:
            return (
                f"The rate {rate} is reasonable, since the stable limit is {limit}, but "
                f"{format_count(run.step_count, 'step')} of that size do not go far enough."
            )
        return (
            f"The steps are too small: rates up to {limit} are stable near the optimum, which is "
            f"{format_approximately(margin)} times this run's {rate}."
        )
    remaining = np.linalg.norm(run.optimal_params - run.final_params)
    return (
        f"The steps are {'too small, or ' * run.has_rate}too few: the last one moved the "
        f"parameters by {format_number(_measure_last_step(run), 2)}, and the optimum is still "
        f"{format_number(remaining, 3)} away."
    )


def format_stable_rate(run: RunDiagnostics) -> str:
    assert run.rule is not None
    return format_number(round_down(run.rule.compute_max_stable_rate(run.spectrum.largest), 3))


def format_approximately(value: float) -> str:
    """Return three digits, without an exponent where that is short."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= value < 1e9 else format_number(value, 3)


def _measure_last_step(run: RunDiagnostics) -> float:
    history = run.fit.history
    return float(
        np.linalg.norm(np.diff(history.vectors[-2:], axis=0)) / np.diff(history.step[-2:])[0]
    )
