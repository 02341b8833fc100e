"""Name a gradient's mistake, by finding the one that explains its values at every point."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from gradfit._checks.finite_differences import Discrepancy
from gradfit._checks.functions import CheckedFunction
from gradfit._checks.mistakes import Mistake
from gradfit._checks.sampling import GradientSamples
from gradfit._dtypes import get_widest_float
from gradfit._formatting import format_list, format_number
from gradfit._tracing.nonfinite import describe_nan_gradient

MAX_SWAP_CANDIDATES = 16


class ExpectedGradient(NamedTuple):
    """The true values of some elements, and the tolerance of each."""

    values: np.ndarray
    tolerance: np.ndarray

    def matches(self, actual: np.ndarray, factor: float = 1) -> bool:
        """Return whether `actual` is `factor` times the values, wherever both are finite."""
        errors = np.abs(actual / factor - self.values)
        is_finite = np.isfinite(errors)
        return bool(is_finite.any() and np.all(errors[is_finite] <= self.tolerance[is_finite]))


def classify_leaf(
    function: CheckedFunction, samples: GradientSamples, leaf_index: int, suspects: Sequence[int]
) -> Mistake | None:
    """Return the mistake in one of the leaves in `suspects`, taking the reference as right."""
    names, shape = list(function.layout.slices), function.layout.shapes[leaf_index]
    name, expected = names[leaf_index], _get_expected(function, samples, leaf_index)
    if (actual := _stack_returned(samples, leaf_index)) is None:
        return Mistake("missing", f"The gradient has no entry for {name}. Return one.", name)

    has_right_shape = actual.shape[1:] == shape
    if has_right_shape:
        is_nonfinite = ~np.isfinite(actual) & (actual != expected.values)
        for k, point in enumerate(samples.points):
            if point.is_near and is_nonfinite[k].any():
                message = (
                    f"The gradient for {name} is NaN or infinite {format_point(k)}, where the "
                    "function is finite. Look for 0/0 (write sign(r) for r/|r|), a log of 0, or an "
                    "overflow."
                )
                return Mistake("not_finite", message, name)
        if not np.any(
            np.nan_to_num(np.abs(actual - expected.values), posinf=0) > expected.tolerance
        ):
            return None

    for other_index in suspects if len(suspects) <= MAX_SWAP_CANDIDATES else ():
        other_actual = _stack_returned(samples, other_index)
        other_expected = _get_expected(function, samples, other_index)
        if (
            other_index != leaf_index
            and other_actual is not None
            and (other_actual.shape, actual.shape)
            == (expected.values.shape, other_expected.values.shape)
            and other_expected.matches(actual)
            and expected.matches(other_actual)
        ):
            pair = tuple(names[index] for index in sorted((leaf_index, other_index)))
            message = f"The gradients for {format_list(pair)} are swapped. Check their order."
            return Mistake("swapped", message, pair[0], leaves=pair)

    if len(shape) >= 2:
        transposed = actual.swapaxes(-1, -2)
        if transposed.shape[1:] == shape and expected.matches(transposed):
            message = f"The gradient for {name} is transposed. Swap the factors, or add .T."
            return Mistake("transposed", message, name)
    if not has_right_shape:
        message = f"The gradient for {name} has shape {actual.shape[1:]}, but {name} has {shape}."
        has_right_size = actual.size == expected.values.size
        remedy = (
            "Reshape it." if has_right_size else "Check which axes are summed: the rows should be."
        )
        return Mistake("shape", f"{message} {remedy}", name)
    return _classify_values(name, actual, expected, function.reference_name)


def classify_discrepancies(
    function: CheckedFunction, samples: GradientSamples, name: str, discrepancies: list[Discrepancy]
) -> Mistake:
    """Return the mistake in a leaf for which finite differences contradict autodiff."""
    points, indices, derivatives, errors = map(np.array, zip(*discrepancies, strict=True))
    expected, autodiff = (
        ExpectedGradient(derivatives, 10 * errors),
        samples.reference[points, indices],
    )
    if not np.isfinite(autodiff).all():
        point = samples.points[points[np.argmin(np.isfinite(autodiff))]].vector
        cause = f"It gives NaN or infinity. {describe_nan_cause(function, point)}"
    elif not autodiff.any():
        cause = (
            "It gives 0. Look for a stop_gradient, or a custom derivative that drops this input."
        )
    else:
        cause = "Look for a wrong custom_vjp or custom_jvp rule, or an unintended stop_gradient."

    if not samples.returned:
        message = f"Autodiff is wrong for {name}, by finite differences."
        return Mistake("autodiff", f"{message} {cause}", name)
    manual = samples.manual[points, indices]
    if np.isfinite(manual).all() and expected.matches(manual):
        message = f"Finite differences agree with your gradient for {name}, and autodiff is wrong."
        return Mistake("autodiff", f"{message} {cause}", name)
    mistake = _classify_values(name, manual, expected, "finite differences")
    return Mistake(mistake.kind, f"{mistake.message} Autodiff is wrong here too. {cause}", name)


def describe_nan_cause(function: CheckedFunction, point: np.ndarray) -> str:
    if function.traced is None:
        return "Its Python branches hide the operation. With jnp.where, this check would name it."
    problem, arrays = (
        function.problem,
        [a for a in jax.tree.leaves(function.arguments) if np.ndim(a)],
    )
    row_count = len(problem.x) if problem and problem._has_rows else len(arrays[0]) if arrays else 0
    return describe_nan_gradient(
        function.traced, point.astype(get_widest_float()), is_row_used=np.ones(row_count, bool)
    )


def format_point(index: int) -> str:
    return "at a point near the given one" if index else "at the given point"


def _classify_values(
    name: str,
    actual: np.ndarray,
    expected: ExpectedGradient,
    reference: str,
) -> Mistake:
    subject = f"The gradient for {name}"
    if not np.nan_to_num(actual).any():
        return Mistake(
            "missing", f"{subject} is always zero, but the function depends on it.", name
        )
    if expected.matches(actual, -1):
        message = f"{subject} has its sign flipped."
        return Mistake("sign", message, name, factor=-1.0)
    is_significant = (np.abs(expected.values) > 10 * expected.tolerance) & np.isfinite(actual)
    if is_significant.sum() > 1:
        values = expected.values[is_significant]
        most_precise = np.argsort(expected.tolerance[is_significant] / np.abs(values))[
            : 1 + len(values) // 2
        ]
        factor = float(np.median((actual[is_significant] / values)[most_precise]))
        if factor != 0 and expected.matches(actual, factor):
            message = f"{subject} is {format_number(factor, 5)} times the true one."
            return Mistake("factor", message, name, factor=factor)
    message = f"{subject} differs from {reference}, and no one sign or factor explains all of it."
    return Mistake("wrong", message, name)


def _get_expected(
    function: CheckedFunction, samples: GradientSamples, leaf_index: int
) -> ExpectedGradient:
    part = list(function.layout.slices.values())[leaf_index]
    shape = (len(samples.points), *function.layout.shapes[leaf_index])
    return ExpectedGradient(
        samples.reference[:, part].reshape(shape), samples.tolerance[:, part].reshape(shape)
    )


def _stack_returned(samples: GradientSamples, leaf_index: int) -> np.ndarray | None:
    """Return what the manual gradient gave for a leaf, with a leading axis of points."""
    if (first := samples.returned[0][leaf_index]) is None:
        return None
    rows = (leaves[leaf_index] for leaves in samples.returned)
    return np.array(
        [row if row is not None and row.shape == first.shape else np.nan * first for row in rows],
        float,
    )
