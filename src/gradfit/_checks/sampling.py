"""Evaluate both gradients at every point, and compute how closely each element should agree."""

from dataclasses import dataclass
from functools import cache
from itertools import islice, product

import chex
import numpy as np

from gradfit._checks.branches import cover_branches
from gradfit._checks.finite_differences import Differences, Estimate
from gradfit._checks.functions import CheckedFunction, LeafGradients, ManualGradient
from gradfit._checks.points import Point, generate_points

FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 1e-6, 1e-4
MANUAL_PERTURBATIONS = 3  # few, since a manual gradient may be a slow loop
AUTODIFF_PERTURBATIONS = 16
MAX_ELEMENTWISE_SIZE = 100
"""With more parameters, a leaf is tested along a direction, which is bisected if it disagrees."""
MAX_GROUPS = 32
MAX_BISECTIONS = 8
MAX_SAMPLED_ELEMENTS = 32


@dataclass(frozen=True)
class GradientSamples:
    """Arrays with a row for each point, the given one first, and a column for each parameter."""

    points: list[Point]
    reference: np.ndarray
    """By autodiff, or by finite differences, which leave NaN where they were not needed."""
    manual: np.ndarray
    """NaN for a leaf that is absent or has the wrong shape."""
    returned: list[LeafGradients]
    """By point, what the manual gradient returned. Empty if there is no manual gradient."""
    tolerance: np.ndarray
    uses_float32: bool
    unreached: list[str]
    """The branches of which no point reaches one side."""

    def __post_init__(self) -> None:
        chex.assert_equal_shape([self.reference, self.manual, self.tolerance])

    @property
    def errors(self) -> np.ndarray:
        """The difference of the two gradients in units of the tolerance. 0 if it is not finite."""
        differences = np.abs(self.manual - self.reference)
        return np.where(
            np.isfinite(differences) & (differences > 0), differences / self.tolerance, 0
        )


def sample_gradients(function: CheckedFunction, manual: ManualGradient | None) -> GradientSamples:
    uses_float32 = any(
        t.itemsize < 8 for t in function.dtypes | (manual.dtypes if manual else set())
    )
    base, dtype = function.base, np.dtype(np.float32 if uses_float32 else float)
    points = generate_points(base, dtype)
    (points, unreached, guard_error), returned = cover_branches(base, points, dtype), []
    if manual is not None:
        returned = [manual.at_start, *(_call_manual(manual, point.vector) for point in points[1:])]
    flat = np.array([_flatten_leaves(function, leaves) for leaves in returned])
    relative = max(FLOAT32_TOLERANCE if uses_float32 else FLOAT64_TOLERANCE, guard_error)
    if not function.has_autodiff:
        assert manual is not None
        reference, tolerance = _sample_differences(
            function, manual, points, flat, uses_float32, guard_error
        )
        return GradientSamples(
            points, reference, flat, returned, tolerance, uses_float32, unreached
        )

    autodiff = np.array([function.value_and_grad(point.vector)[1] for point in points])
    # Each element is judged by its own size, here and at the other points, since here it may be 0.
    tolerance = relative * _add_upper_quartile(np.abs(np.nan_to_num(autodiff, posinf=0, neginf=0)))
    flat = autodiff if manual is None else flat
    samples = GradientSamples(points, autodiff, flat, returned, tolerance, uses_float32, unreached)
    if manual and (suspects := np.flatnonzero((samples.errors > 1).any(axis=1))).size:
        ranges = [_measure_instability(function, manual, points[k], uses_float32) for k in suspects]
        noise, jumps = np.swapaxes(ranges, 0, 1)
        # Rounding error can repeat by chance, so each point also uses that of the others.
        tolerance[suspects] += 20 * _add_upper_quartile(noise) + 2 * jumps
    return samples


def _sample_differences(
    function: CheckedFunction,
    manual: ManualGradient,
    points: list[Point],
    flat: np.ndarray,
    uses_float32: bool,
    guard_error: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return finite differences and their tolerance, for a sample of each leaf that they refute."""
    reference, tolerance = np.full(flat.shape, np.nan), np.full(flat.shape, np.inf)
    differences = [Differences(function, point) for point in points]
    is_noisy = uses_float32 or any(
        d.noise > 1e-9 * abs(function.base_value(d.point.vector)) for d in differences[1:3]
    )
    relative = max(FLOAT32_TOLERANCE if is_noisy else FLOAT64_TOLERANCE, guard_error)
    allowed = relative * _add_upper_quartile(np.abs(np.nan_to_num(flat, posinf=0, neginf=0)))
    ranges = cache(lambda k: _measure_manual_range(function, manual, points[k], is_noisy))

    def is_wrong(k: int, index: int, estimate: Estimate) -> bool:
        margin = abs(flat[k, index] - estimate.value) - 10 * estimate.error - allowed[k, index]
        return estimate.refutes(flat[k, index]) and margin > 0 and margin > 4 * ranges(k)[index]

    def find_wrong(indices: np.ndarray) -> list[int]:
        """Return the refuted elements at the first point that has any."""
        for k in (*range(1, len(points)), 0):
            finite = indices[np.isfinite(flat[k, indices])]
            is_small = function.layout.size <= MAX_ELEMENTWISE_SIZE
            groups = finite[:, None] if is_small else [finite] * bool(len(finite))
            found = (item for group in groups for item in differences[k].bisect(group, flat[k]))
            tried = islice(found, None if is_small else MAX_BISECTIONS)
            if wrong := list(islice((i for i, e in tried if is_wrong(k, i, e)), 2)):
                return wrong
        return []

    leaves = [np.arange(part.start, part.stop) for part in function.layout.slices.values()]
    for group in np.array_split(np.arange(len(leaves)), min(MAX_GROUPS, len(leaves))):
        indices = np.concatenate([leaves[leaf] for leaf in group])
        if len(group) > 1 and np.isfinite(flat[0, indices]).all() and not find_wrong(indices):
            continue
        for leaf in (leaves[leaf] for leaf in group):
            wrong = find_wrong(leaf)
            if not wrong and np.isfinite(flat[0, leaf]).all():
                continue
            others = np.random.RandomState(0).permutation(leaf)[
                : max(2, MAX_SAMPLED_ELEMENTS // len(leaves))
            ]
            for k, index in product(range(len(points)), np.union1d(wrong, others).astype(int)):
                estimate = differences[k].estimate_element(index)
                reference[k, index] = estimate.value
                limit = 10 * estimate.error + relative * abs(estimate.value)
                difference = abs(flat[k, index] - estimate.value)
                is_refuted = np.isfinite(difference) and is_wrong(k, index, estimate)
                tolerance[k, index] = (
                    min(limit, 0.99 * difference)
                    if is_refuted
                    else np.fmax(limit, 1.01 * difference)
                )
    return reference, tolerance


def _add_upper_quartile(values: np.ndarray) -> np.ndarray:
    return values + np.quantile(values, 0.75, axis=0, method="lower")


def _measure_instability(
    function: CheckedFunction, manual: ManualGradient, point: Point, uses_float32: bool
) -> list[np.ndarray]:
    """Return the ranges of the two gradients' difference, and of autodiff, around a point.

    A mistake is the same at each perturbation, rounding error is not, and at a kink autodiff jumps.
    """
    vectors = _perturb(point, uses_float32)
    autodiff = np.array([function.value_and_grad(vector)[1] for vector in vectors])
    count = 2 * MANUAL_PERTURBATIONS
    manuals = [
        _flatten_leaves(function, _call_manual(manual, vector)) for vector in vectors[:count]
    ]
    return [
        np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values), posinf=0)
        for values in (manuals - autodiff[:count], autodiff)
    ]


def _measure_manual_range(
    function: CheckedFunction, manual: ManualGradient, point: Point, uses_float32: bool
) -> np.ndarray:
    """Return how far the manual gradient moves by rounding error, or across a kink."""
    vectors = [point.vector, *_perturb(point, uses_float32)[: 2 * MANUAL_PERTURBATIONS]]
    values = [_flatten_leaves(function, _call_manual(manual, vector)) for vector in vectors]
    return np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values), posinf=0)


def _perturb(point: Point, uses_float32: bool) -> list[np.ndarray]:
    relative, absolute = (3e-6, 1e-4) if uses_float32 else (1e-10, 1e-9)
    sizes = relative * np.abs(point.vector) + absolute * point.radius
    offsets = sizes * np.random.RandomState(1).standard_normal((AUTODIFF_PERTURBATIONS, len(sizes)))
    return [point.vector + sign * offset for offset in offsets for sign in (1, -1)]


def _call_manual(manual: ManualGradient, vector: np.ndarray) -> LeafGradients:
    try:
        return manual(vector)
    except ArithmeticError, ValueError:  # Python's math raises these for infinity and NaN
        return [None if leaf is None else np.nan * leaf for leaf in manual.at_start]


def _flatten_leaves(function: CheckedFunction, leaves: LeafGradients) -> np.ndarray:
    return np.concatenate(
        [
            np.ravel(leaf if leaf is not None and leaf.shape == shape else np.full(shape, np.nan))
            for leaf, shape in zip(leaves, function.layout.shapes, strict=True)
        ]
    )
