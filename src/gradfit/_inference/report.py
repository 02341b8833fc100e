"""The text of a summary: its table, its notes, and the reason for each figure that it omits."""

import numpy as np
lazy from scipy.special import chdtrc

from gradfit import losses
from gradfit._formatting import format_count, format_list, format_number
from gradfit._inference.fit_statistics import PERFECT_FIT_REASON
from gradfit._loss_declarations import get_target_domain
from gradfit._reports import Cell, Report, Table
lazy from gradfit._inference.estimates import Summary

COVARIANCE_DESCRIPTIONS = {
    "classical": "classical, s²(JᵀJ)⁻¹, which assumes independent errors of one variance",
    "likelihood": "from the summed loss's inverse Hessian, which assumes that the loss is the "
    "data's negative log-likelihood",
    "moderated": "from the moderated sandwich, which allows for overdispersion, and lets a rare "
    "group borrow its variance from all rows",
    "hc3": "robust (the leverage-corrected sandwich, HC3), which assumes only independent rows",
    "robust": "robust (the HC0 sandwich), which assumes independent rows, and many of them for "
    "each parameter",
    "bootstrap": "from the bootstrap, which refits with random weights on the rows",
}
KNOWN_ERROR_DESCRIPTION = "absolute: they come from sigma, and not from the size of the residuals"
GAUSSIAN_DESCRIPTION = "from the Gaussian likelihood, at its own estimate of the variance"
WEIGHT_DESCRIPTIONS = {
    "frequency": "Weights are frequencies: a row of weight 2 is two observations.",
    "trials": "Weights are frequencies: the trials that each proportion is of.",
    "precision": "Weights are precisions, as in WLS: each row is one observation.",
}
FEW_ROWS_REASON = (
    "too few rows determine the value to estimate its variance. Merge rare groups, or add rows"
)
PARAMETER_REASONS = {
    "at lower bound": "an estimate at a bound is not normally distributed",
    "at upper bound": "an estimate at a bound is not normally distributed",
    "too few rows": FEW_ROWS_REASON,
    "ties": "ties in y hide how much the estimate varies. Use a squared error, or model the "
    "probability of each value",
}


def list_omissions(summary: Summary) -> dict[str, str]:
    names, figures = summary.parameter_names, summary._fit_statistics._asdict()
    reasons = {names[k]: PARAMETER_REASONS[label] for k, label in _label_omissions(summary).items()}
    figures["f_statistic"] = figures["f_pvalue"] = figures.pop("f_test")
    reasons |= {name: reason for name, reason in figures.items() if isinstance(reason, str)}
    if not summary._is_smooth:
        for name in ("leverage", "studentized_residuals", "cooks_distance"):
            reasons[name] = "it needs the loss's curvature, which few or no rows have here"
    elif not summary._is_separable:
        reasons["studentized_residuals"] = "the loss combines several predictions of each row"
    if summary._fit_statistics.is_perfect:
        names = ("statistics", "pvalues", "studentized_residuals", "cooks_distance")
        reasons |= dict.fromkeys(names, PERFECT_FIT_REASON)
    return reasons


def build_report(summary: Summary) -> Report:
    problem, degrees = summary.fit.problem, summary._measures[1]
    has_own_degrees = summary._uncertainty.degrees_of_freedom.rows is not None
    uses_t = has_own_degrees or np.isfinite(summary.degrees_of_freedom)
    header = ["parameter", "estimate", "std. error", "t" if uses_t else "z"]
    header += ["df"] * has_own_degrees + ["p", "95% from", "to"]
    labels, bounds = _label_omissions(summary), summary.fit._traced.bounds
    rows: list[list[Cell]] = []
    for index, record in enumerate(summary.to_records()):
        name, estimate, error, statistic, pvalue, *ends = record.values()
        cells = [format_number(error, 4), format_number(statistic, 4)]
        cells += [
            format_number(round(degrees[index], 1 if degrees[index] < 100 else 0))
        ] * has_own_degrees
        cells += [format_number(pvalue, 3), *ends]
        cells = ["" if cell == "nan" else cell for cell in cells]
        if index in labels or bounds.lower[index] == bounds.upper[index]:
            cells = [labels.get(index, "fixed"), *[""] * (len(cells) - 1)]
        rows.append([name, estimate, *cells])
    paragraphs = [_describe_errors(summary, has_own_degrees), _describe_fit(summary)]
    return Report("Summary", [problem._describe(), Table(header, rows), *filter(None, paragraphs)])


def _label_omissions(summary: Summary) -> dict[int, str]:
    """Return the text that stands in place of each missing standard error."""
    fit, is_tied = summary.fit, summary._uncertainty.is_tied
    has_few_rows = np.isnan(
        summary._uncertainty.degrees_of_freedom.compute(np.eye(len(summary._errors)))
    )
    labels = {} if is_tied is None else dict.fromkeys(np.flatnonzero(is_tied).tolist(), "ties")
    labels |= dict.fromkeys(np.flatnonzero(has_few_rows).tolist(), "too few rows")
    reached = fit._traced.parameters.find_bounds_reached(fit.history.vectors[-1])
    return labels | {index: f"at {side} bound" for index, side in reached.items()}


def _describe_errors(summary: Summary, has_own_degrees: bool) -> str:
    cov, loss = summary.cov, summary.fit.problem.loss
    description = COVARIANCE_DESCRIPTIONS[cov]
    if summary.chi_square is not None and cov in ("classical", "likelihood"):
        description = KNOWN_ERROR_DESCRIPTION
    elif cov == "likelihood" and (loss is losses.mse or loss is losses.sse):
        description = GAUSSIAN_DESCRIPTION
    notes = [f"Standard errors are {description}."]
    if not summary._is_smooth and cov != "bootstrap":
        notes.append('They are unreliable, since few rows have curvature. Use cov="bootstrap".')
    if summary._fit_statistics.has_uneven_noise:
        notes.append('The residuals\' size changes with the predictions, so prefer cov="hc3".')
    if summary._fit_statistics.is_perfect:
        notes.append(f"There are no tests: {PERFECT_FIT_REASON}.")
    elif has_own_degrees:
        notes.append(
            "Each test uses t, with degrees of freedom (df) from the rows that it rests on."
        )
    elif np.isfinite(summary.degrees_of_freedom):
        count = format_number(summary.degrees_of_freedom, 9)
        notes.append(f"Tests use t with {count} degree{'s' * (count != '1')} of freedom.")
    if summary.weight_type is not None:
        kind = "trials" if summary._weights.is_trials else summary.weight_type
        notes.append(WEIGHT_DESCRIPTIONS[kind])
    if summary._is_centered:
        notes.append(
            "Only differences between classes are determined, so each row compares a class with "
            "the mean of all. To compare two classes, use propagate_error."
        )
    labels, names = _label_omissions(summary), summary.parameter_names
    if summary._is_at_bound.any():
        notes.append(
            "A parameter at a bound has no standard error, since its estimate is not normally "
            "distributed." + " The others' take it as fixed there." * (cov != "bootstrap")
        )
    for label in ("too few rows", "ties"):
        if selected := [names[index] for index in labels if labels[index] == label]:
            subject = format_list(selected, 6)
            notes.append(f"There is no standard error for {subject}: {PARAMETER_REASONS[label]}.")
    return " ".join(notes)


def _describe_fit(summary: Summary) -> str:
    r2, adjusted_r2, stderr, f_test, chi_square, residual_count, *_ = summary._fit_statistics
    notes, domain = [], get_target_domain(summary.fit.problem.loss)
    if not isinstance(stderr, str):
        values = format_list([format_number(value, 4) for value in np.ravel(stderr)], 6)
        notes.append(f"The residual standard error is {values}.")
    if isinstance(r2, str):
        notes.append(f"There is no R²: {r2}.")
    else:
        notes.append(
            f"R²{f' of the {domain.mean_name}' if domain else ''} is {format_number(r2)}, "
            "centred: measured against the mean of y."
        )
    if not isinstance(adjusted_r2, str):
        notes.append(f"Adjusted R² is {format_number(adjusted_r2)}.")
    if not isinstance(f_test, str):
        notes.append(
            f"F is {format_number(f_test.statistic, 4)} on {f_test.model_count:,} and "
            f"{f_test.residual_count:,.0f} degrees of freedom "
            f"(p = {format_number(f_test.pvalue, 3)})."
        )
    if not isinstance(chi_square, str):
        notes.append(_describe_chi_square(chi_square, int(residual_count)))
    return " ".join(notes)


def _describe_chi_square(chi_square: float, count: int) -> str:
    sentence = f"χ² is {format_number(chi_square)} on {format_count(count, 'degree')} of freedom"
    if not count:
        return f"{sentence}."
    pvalue = float(chdtrc(count, chi_square))
    reduced = format_number(chi_square / count, 4)
    sentence += f", a reduced χ² of {reduced} (p = {format_number(pvalue, 3)})."
    if pvalue < 1e-3:
        return (
            f"{sentence} That is too large for this sigma: the model misses the data, or sigma "
            "and so these standard errors are too small."
        )
    if pvalue > 1 - 1e-3:
        return f"{sentence} That is too small for this sigma, which may overstate the noise."
    return sentence
