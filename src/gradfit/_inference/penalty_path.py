"""The optimum at each strength of a penalty, and the strength that cross-validation chooses."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np

from gradfit._exceptions import ConvergenceWarning, issue_warning
from gradfit._formatting import format_count, format_number
from gradfit._inference.folds import CrossValidation, Fold, make_folds, select_rows
from gradfit._inference.gram_folds import validate_by_gram
from gradfit._progress import show_progress
from gradfit._reports import Printable, Report, Table
from gradfit._scope import open_call_scope
from gradfit._solvers import structure
from gradfit._solvers.objectives import compute_penalty, get_objective
from gradfit._solvers.restarts import find_minimum_near
from gradfit._solvers.solve import build_convergence_warning, solve_traced_problem
from gradfit._traced_problem import TracedProblem, trace_problem
from gradfit._tracing.flat_objective import ElasticNet
from gradfit._validation.arguments import validate_positive, validate_type
from gradfit.core.objective import Penalty
from gradfit.penalties import Shrinkage
from gradfit.problem import Problem
from gradfit.results import Fit

COLUMN_TITLES = {"loss": "objective", "nonzero": "non-zero, of those penalised"}


class _Fits(Mapping[float, Fit]):
    """Solves at a strength when it is first read, from the nearest solution so far."""

    def __init__(self, traced: TracedProblem, penalties: Mapping[float, Penalty]) -> None:
        self._traced, self.penalties, self._solved = traced, penalties, dict[float, Fit]()
        # A user's penalty may read a variable that changes later, so it is traced at once.
        self._problems = {
            strength: traced.replace_penalty(penalty)
            for strength, penalty in penalties.items()
            if type(penalty) is not Shrinkage
        }

    @open_call_scope
    def __getitem__(self, strength: float) -> Fit:
        if strength not in self._solved:
            traced = self._problems.get(strength) or self._traced.replace_penalty(
                self.penalties[strength]
            )
            traced.validate_data_unchanged()
            nearest = min(self._solved, key=lambda other: abs(other - strength), default=None)
            start = None if nearest is None else self._solved[nearest].history.vectors[-1]
            self._solved[strength] = solve_traced_problem(traced, start)
        return self._solved[strength]

    def __iter__(self) -> Iterator[float]:
        return iter(self.penalties)

    def __len__(self) -> int:
        return len(self.penalties)

    def __contains__(self, strength: object) -> bool:
        return strength in self.penalties

    def get_elastic_net(self, strength: float) -> ElasticNet | None:
        if type(penalty := self.penalties[strength]) is Shrinkage:
            return structure.read_shrinkage(self._traced, cast("Shrinkage", penalty))
        return structure.get_elastic_net(self._problems[strength])

    def find_penalized(self) -> np.ndarray:
        """Return the parameters that the strongest penalty depends on."""
        if (net := self.get_elastic_net(max(self))) is not None:
            return net.strengths > 0
        traced = self._problems[max(self)]
        penalty, layout = traced.widest_traces.penalty, traced.layout
        assert penalty is not None
        points = (
            np.random.default_rng(0).standard_normal((8, layout.size))
            * np.logspace(-3, 4, 8)[:, None]
        )
        gradients = jax.vmap(jax.grad(lambda vector: penalty(layout.unflatten(vector))))(points)
        return np.asarray(gradients != 0).any(axis=0)


@dataclass(frozen=True, eq=False, repr=False)
class PenaltyPath(Printable):
    """`fits[strength]` is the result of `solve` at that strength, on all rows.

    The attributes from cross-validation are None without `cv`.
    """

    problem: Problem
    fits: _Fits
    _fold_losses: np.ndarray | None = None
    """A row for each fold, and a column for each strength."""

    @property
    def validation_loss(self) -> dict[float, float] | None:
        """By strength: the loss on the held-out rows, without the penalty, averaged over folds."""
        losses = self._fold_losses
        return (
            None
            if losses is None
            else dict(zip(self.fits, losses.mean(axis=0).tolist(), strict=True))
        )

    @property
    def validation_stderr(self) -> dict[float, float] | None:
        """By strength: the standard error of that mean. None also with a single fold."""
        if (losses := self._fold_losses) is None or len(losses) < 2:
            return None
        with np.errstate(invalid="ignore"):
            errors = losses.std(axis=0, ddof=1) / np.sqrt(len(losses))
        return dict(zip(self.fits, errors.tolist(), strict=True))

    @property
    def best_strength(self) -> float | None:
        """The strength of lowest validation loss, or the largest of several."""
        losses = self.validation_loss
        return None if losses is None else min(losses, key=lambda s: (losses[s], -s))

    @property
    def one_stderr_strength(self) -> float | None:
        """The largest strength whose validation loss is within one standard error of the lowest."""
        losses, errors, best = self.validation_loss, self.validation_stderr, self.best_strength
        if losses is None or errors is None or best is None:
            return None
        return max(s for s in losses if losses[s] <= losses[best] + errors[best])

    @property
    def best_fit(self) -> Fit | None:
        """The fit to all rows at `best_strength`."""
        return None if (best := self.best_strength) is None else self.fits[best]

    @open_call_scope
    def to_records(self) -> list[dict[str, Any]]:
        """List the table's rows, for `pandas.DataFrame` or `polars.DataFrame`.

        Returns:
            For each `strength`: the whole objective as `loss`, the `penalty` that is part of it,
            how many of the penalised parameters are `nonzero`, and the `status`. With `cv`, also
            `validation_loss` and `validation_stderr`.
        """
        is_penalized = self.fits.find_penalized()
        columns = {
            "validation_loss": self.validation_loss,
            "validation_stderr": self.validation_stderr,
        }
        return [
            {
                "strength": strength,
                "loss": fit.loss,
                "penalty": compute_penalty(fit._traced, fit.history.vectors[-1]),
                "nonzero": int(np.count_nonzero(fit.history.vectors[-1][is_penalized])),
                "status": fit.status,
                **{name: column[strength] for name, column in columns.items() if column},
            }
            for strength, fit in self.fits.items()
        ]

    def _build_report(self) -> Report:
        records = self.to_records()
        rows = [[format_number(first), *rest] for first, *rest in map(dict.values, records)]
        header = [COLUMN_TITLES.get(name, name.replace("_", " ")) for name in records[0]]
        description = self.fits[records[-1]["strength"]].problem._describe()
        notes = [f"In the last row: {description}", *self._describe_choice()]
        return Report("Penalty path", [Table(header, rows), *notes])

    def _describe_choice(self) -> list[str]:
        if self._fold_losses is None or (best := self.best_strength) is None:
            return []
        note = (
            f"Over {format_count(len(self._fold_losses), 'fold')}, the validation loss is lowest "
            f"at strength {format_number(best)}."
        )
        if (simplest := self.one_stderr_strength) is not None:
            note += f" The largest within one standard error is {format_number(simplest)}."
        if len(self.fits) > 1 and best > 0 and best in (min(self.fits), max(self.fits)):
            side = "larger" if best == max(self.fits) else "smaller"
            note += f" The lowest is at the end of the range, so try {side} strengths too."
        return [note]


@open_call_scope
def penalty_path(
    problem: Problem,
    make_penalty: Callable[[float], Penalty],
    strengths: Iterable[float],
    *,
    cv: CrossValidation | None = None,
) -> PenaltyPath:
    """Minimise loss + make_penalty(strength)(params) at each strength, and choose among them.

    Args:
        problem: The data, model and loss. Its own penalty is replaced.
        make_penalty: A function of the strength, such as `penalties.lasso`.
        strengths: The values to solve at, each 0 or more.
        cv: A number of folds, a scikit-learn splitter, or pairs of training and validation
            indices. A number takes consecutive rows, as scikit-learn does, so shuffle sorted data.

    Returns:
        The fits, by strength. With `cv`, also the validation losses and the best fit. Each other
        fit is then solved when it is first read.

    >>> import gradfit as gf
    >>> problem = gf.Problem(*gf.datasets.stackloss())
    >>> path = gf.penalty_path(problem, gf.penalties.lasso, [1, 500], cv=3)
    >>> [row["nonzero"] for row in path.to_records()], path.best_strength
    ([3, 0], 1.0)
    """
    traced = trace_problem(problem)
    validate_type(strengths, Iterable, "strengths", "[0.01, 0.1, 1]")
    if not callable(make_penalty) or isinstance(make_penalty, Shrinkage):
        raise TypeError(
            "make_penalty must be a function of the strength, such as penalties.lasso or "
            f"lambda s: penalties.elastic_net(s, 0.1), but it is {make_penalty!r}."
        )
    values = [validate_positive(s, "each strength", allow_zero=True) for s in strengths]
    if not values:
        raise ValueError("strengths is empty. Pass strengths such as [0.01, 0.1, 1].")
    folds = None if cv is None else make_folds(traced, cv)
    fits = _Fits(traced, {strength: make_penalty(strength) for strength in values})
    path = PenaltyPath(problem, fits, _cross_validate(traced, fits, folds) if folds else None)
    for strength in sorted(fits, reverse=True) if (best := path.best_strength) is None else [best]:
        fits[strength]
    return path


def _cross_validate(traced: TracedProblem, fits: _Fits, folds: Sequence[Fold]) -> np.ndarray:
    """Go from the strongest penalty down, since its solution is the simplest."""
    strengths = sorted(fits, reverse=True)
    losses = validate_by_gram(traced, list(map(fits.get_elastic_net, strengths)), folds)
    if losses is None:
        losses = np.full((len(folds), len(strengths)), np.nan)
    failures: list[tuple[int, float, ConvergenceWarning]] = []
    with show_progress(int(np.isnan(losses).sum()), None, "cross-validation") as advance_progress:
        for index in np.flatnonzero(np.isnan(losses).any(axis=1)).tolist():
            training, validation = (select_rows(traced, rows) for rows in folds[index])
            start = None
            for column in np.flatnonzero(np.isnan(losses[index])).tolist():
                penalized = training.replace_penalty(fits.penalties[strengths[column]])
                result = find_minimum_near(penalized, start)
                if not result.is_converged:
                    warning = (
                        failures[0][2] if failures else build_convergence_warning(penalized, result)
                    )
                    failures.append((index, strengths[column], warning))
                start = result.params if result.is_converged else None
                losses[index, column] = get_objective(validation).value(result.params)
                advance_progress(1)
    if failures:
        index, strength, first = failures[0]
        first.message = (
            f"{len(failures):,} of {losses.size:,} fits to the folds did not converge, so their "
            f"validation losses are unreliable. In fold {index}, at strength "
            f"{format_number(strength)}: {first.message}"
        )
        issue_warning(ConvergenceWarning(**vars(first)))
    losses[np.isnan(losses)] = np.inf
    if not np.isfinite(losses).all(axis=0).any():
        raise ValueError(
            "the validation loss is NaN or infinite in some fold at every strength. The "
            "model's predictions for held-out rows are outside the loss's domain. Keep them inside "
            "it, with a link such as exp."
        )
    return losses[:, [strengths.index(strength) for strength in fits]]
