"""Direct evaluation of a case's functions, and searches for counterexamples. Nothing calls gradfit.

Each function is compiled once for a fixed batch size, with its constants as arguments, and is
shared by every structure and scale that uses it.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from tests.properties.generators import Case, Loss, Model, Params, Penalty, get_breakpoints
from tests.properties.sampling import Data, create_rng

BATCH_SIZE = 64

# The excess loss that docs/fitting.md allows, as a fraction of the reduction and of the final loss.
# It bounds a second-order estimate, so the true excess is allowed twice as much.
CONVERGENCE_TOLERANCE = 2e-6

# The largest rounding error in the corpus is that of the expanded square with y near 1000:
# eps * y**2 = 2e-10 per row, for a loss near 0.5.
OBJECTIVE_TOLERANCE = 1e-8

# Relative step sizes. Those below 1e-7 only establish whether the objective rises first.
STEP_SIZES = np.geomspace(1e-10, 1e-3, 15)


def flatten_params(params: Params) -> np.ndarray:
    return np.concatenate([np.ravel(params[key]) for key in sorted(params)]).astype(float)


def unflatten_params(points: np.ndarray, template: Params) -> Params:
    """Invert `flatten_params` along the last axis of `points`."""
    keys = sorted(template)
    parts = np.split(points, np.cumsum([np.size(template[key]) for key in keys])[:-1], axis=-1)
    return {
        key: part.reshape(points.shape[:-1] + np.shape(template[key]))
        for key, part in zip(keys, parts, strict=True)
    }


@cache
def compile_model(model: Model) -> Callable[[Params, np.ndarray], jax.Array]:
    return jax.jit(jax.vmap(model.predict, (0, None)))


@cache
def compile_loss(loss: Loss) -> Callable[[np.ndarray, Data], jax.Array]:
    return jax.jit(jax.vmap(lambda p, data: jnp.mean(loss(p, data.y, data)), (0, None)))


@cache
def compile_penalty(penalty: Penalty) -> Callable[[Params, Data], jax.Array]:
    return jax.jit(jax.vmap(penalty, (0, None)))


def map_batches(function: Callable[[np.ndarray], jax.Array], points: np.ndarray) -> np.ndarray:
    """Map `function` over all but the last axis of `points`, in padded batches of `BATCH_SIZE`."""
    flat = points.reshape(-1, points.shape[-1])
    padded = np.pad(flat, [(0, -len(flat) % BATCH_SIZE), (0, 0)], mode="edge")
    values = [function(batch) for batch in padded.reshape(-1, BATCH_SIZE, flat.shape[1])]
    return np.concatenate(values)[: len(flat)].reshape(points.shape[:-1])


def evaluate_objective(case: Case, points: np.ndarray, data: Data | None = None) -> np.ndarray:
    """Return the objective at flat parameter vectors of shape `(..., parameter_count)`."""
    data = case.data if data is None else data
    structure = case.structure

    def evaluate_batch(batch: np.ndarray) -> np.ndarray:
        params = unflatten_params(batch, case.create_init())
        predictions = compile_model(structure.model)(params, data.x)
        values = np.asarray(compile_loss(structure.loss)(predictions, data))
        if structure.penalty is None:
            return values
        return values + np.asarray(compile_penalty(structure.penalty)(params, data))

    return map_batches(evaluate_batch, points)


def evaluate_loss(case: Case, residuals: np.ndarray) -> np.ndarray:
    """Return the loss at residual vectors of shape `(..., row_count)`."""
    function = compile_loss(case.structure.loss)
    return map_batches(lambda batch: function(case.data.y + batch, case.data), residuals)


def compute_objective_range(
    case: Case, point: np.ndarray, data: Data | None = None
) -> tuple[float, float]:
    """Return the extremes of the objective over points that equal `point` up to rounding.

    A solver can stop on a discontinuity, where the order of operations decides the branch.
    """
    perturbations = create_rng("rounding").uniform(-1e-14, 1e-14, (BATCH_SIZE, point.size))
    perturbations[0] = 0
    values = evaluate_objective(case, point * (1 + perturbations), data)
    return values.min(), values.max()


def assert_objective_value(
    case: Case, params: Params, reported: float, data: Data | None = None
) -> None:
    lower, upper = compute_objective_range(case, flatten_params(params), data)
    tolerance = OBJECTIVE_TOLERANCE * abs(upper)
    assert lower - tolerance <= reported <= upper + tolerance, (
        f"the reported loss is {reported:.12g}, but the objective is {upper:.12g} at {params}"
    )


def compute_excess_tolerance(case: Case, point: np.ndarray) -> float:
    """Return the excess loss that a "converged" result at `point` may have."""
    initial, final = evaluate_objective(case, np.stack([flatten_params(case.create_init()), point]))
    bound = min(abs(initial - final), abs(final))
    return CONVERGENCE_TOLERANCE * bound + OBJECTIVE_TOLERANCE * abs(final)


def generate_directions(case: Case, point: np.ndarray) -> np.ndarray:
    """Return coordinate and random directions of both signs, relative to `point` and to y."""
    random_directions = create_rng("directions", str(case)).normal(size=(12, point.size))
    directions = np.vstack([np.eye(point.size), random_directions])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = np.vstack([directions * abs(point), directions * case.scale.unit])
    return np.vstack([directions, -directions])


def find_local_improvement(case: Case, point: np.ndarray) -> str | None:
    """Describe a nearby point whose objective is lower by more than the tolerance, if one exists.

    A ray ends where the objective first rises. "converged" claims only a local minimum, and a
    jump or a sort can put a separate, lower minimum within the largest step.
    """
    steps = STEP_SIZES[:, None] * generate_directions(case, point)[:, None, :]
    values = evaluate_objective(case, point + steps)
    lower, upper = compute_objective_range(case, point)
    has_risen = np.logical_or.accumulate(values > upper + (upper - lower), axis=1)
    reductions = np.where(has_risen, 0, upper - values)
    index = np.unravel_index(np.argmax(reductions), reductions.shape)
    tolerance = compute_excess_tolerance(case, point)
    if reductions[index] <= tolerance:
        return None
    return (
        f"the step {steps[index]} from {point} lowers the objective {upper:.9g} by "
        f"{reductions[index]:.3g}; the tolerance is {tolerance:.3g}"
    )


def find_quadratic_violation(case: Case, point: np.ndarray) -> str | None:
    """Describe a point where the objective is not `f(point) + curvature * distance**2`."""
    directions = generate_directions(case, point)
    # Offsets differ by ray, so that the rays together cover the range without gaps.
    offsets = create_rng("distances").uniform(0, 1, (len(directions), 1))
    distances = 10 ** (np.arange(-2, 7, 0.5) + offsets / 2)
    points = point + distances[..., None] * directions[:, None, :]
    values = evaluate_objective(case, points)
    minimum = evaluate_objective(case, point)
    curvatures = np.maximum((values[:, -1:] - minimum) / distances[:, -1:] ** 2, 0)
    expected = minimum + curvatures * distances**2
    errors = abs(values - expected) / np.maximum(abs(values), abs(expected))
    index = np.unravel_index(np.argmax(errors), errors.shape)
    if errors[index] <= 10 * OBJECTIVE_TOLERANCE:
        return None
    return (
        f"the objective is {values[index]:.9g} at {points[index]}, but a quadratic with its "
        f"minimum at {point} is {expected[index]:.9g}"
    )


def generate_residuals(case: Case) -> np.ndarray:
    """Return constant vectors at each breakpoint, then random vectors from 1e-2 to 1e5 units."""
    # The factor selects one side of each discontinuity, so that rounding does not.
    breakpoints = (1 + 1e-9) * get_breakpoints(case.data)
    constants = np.concatenate([breakpoints, -breakpoints])[:, None] * np.ones(case.row_count)
    magnitudes = case.scale.unit * np.geomspace(1e-2, 1e5, BATCH_SIZE - len(constants))[:, None]
    noise = create_rng("residuals", str(case)).normal(size=(len(magnitudes), case.row_count))
    return np.vstack([constants, magnitudes * noise])


def estimate_loss_roundoff(case: Case, values: np.ndarray) -> np.ndarray:
    """Bound the rounding error, including cancellation between terms of the size of the targets."""
    return 1e-12 * (abs(values) + abs(evaluate_loss(case, -case.data.y)))


def compute_second_differences(case: Case, relative_step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return central second differences of the loss, and bounds on their rounding errors."""
    centers = generate_residuals(case)
    random_direction = create_rng("differences").normal(size=case.row_count)
    directions = np.stack([np.ones(case.row_count), random_direction])[:, None, :]
    steps = relative_step * (abs(centers).max(axis=1, keepdims=True) + case.scale.unit) * directions
    forward, backward = evaluate_loss(case, np.stack([centers + steps, centers - steps]))
    differences = forward + backward - 2 * evaluate_loss(case, centers)
    return differences, estimate_loss_roundoff(case, forward + backward)


def refutes_convexity(case: Case) -> bool:
    """Return whether the loss at a midpoint exceeds the mean of the losses at the two ends."""
    results = (compute_second_differences(case, step) for step in (1e-3, 2e-2, 0.2, 1))
    return any(np.any(differences < -roundoff) for differences, roundoff in results)


def refutes_smoothness(case: Case) -> bool:
    """Return whether a second difference at a breakpoint is of first order or lower in the step.

    Each step is 10 times smaller than the last, which divides the second difference by 100 if the
    gradient is Lipschitz, by 10 at a kink, and by 1 at a jump.
    """
    coarse, _ = compute_second_differences(case, 1e-6)
    fine, roundoff = compute_second_differences(case, 1e-7)
    return bool(np.any(abs(fine) > abs(coarse) / 30 + roundoff))


def refutes_symmetry(case: Case) -> bool:
    """Return whether negating a residual vector changes the loss."""
    residuals = generate_residuals(case)
    positive, negative = evaluate_loss(case, np.stack([residuals, -residuals]))
    return bool(np.any(abs(positive - negative) > estimate_loss_roundoff(case, positive)))


def refutes_separability(case: Case) -> bool:
    """Return whether exchanging rows between two residual vectors changes their total loss."""
    first = generate_residuals(case)
    second = np.roll(first, 1, axis=0)
    is_exchanged = create_rng("exchange").random(first.shape) < 0.5
    exchanged = [np.where(is_exchanged, second, first), np.where(is_exchanged, first, second)]
    before = evaluate_loss(case, np.stack([first, second])).sum(axis=0)
    after = evaluate_loss(case, np.stack(exchanged)).sum(axis=0)
    return bool(np.any(abs(before - after) > estimate_loss_roundoff(case, before)))


def compute_duplication_ratio(case: Case) -> float:
    """Return the factor by which duplicating every row multiplies the loss: 2 for a sum."""
    doubled = case.data.take_rows(np.tile(np.arange(case.row_count), 2))
    doubled_loss = np.mean(
        np.asarray(case.structure.loss(jnp.zeros_like(doubled.y), doubled.y, doubled))
    )
    return doubled_loss / evaluate_loss(case, -case.data.y)
