"""The search by values finds a lower point behind a nearby jump, within its work limit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gradfit._solvers.neighborhood import RADII, WORK_LIMIT, find_lower_neighbor, move_off_jump
from gradfit._tracing.flat_objective import FlatObjective
from tests.solvers.objectives import FirstOrderObjective

CENTER = np.array([1.0, -2.0, 3.0])


class RecordingObjective(FlatObjective):
    def __init__(self, function):
        self.function, self.points = function, []

    def value_and_grad(self, params):
        self.points.append(params)
        return self.function(params), None

    def hessian_vector_product(self, params, vector):
        raise AssertionError("the search must use only values")


def compute_distance(params):
    return np.sum((params - CENTER) ** 2)


def run_search(objective, params=CENTER, threshold=0.0, target_count=1, seed=0):
    return find_lower_neighbor(objective, params, np.ones(3), threshold, target_count, seed)


def test_minimum_has_no_lower_neighbor():
    assert run_search(RecordingObjective(compute_distance)) is None


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(("distance", "is_found"), [(1e-6, True), (1e-2, True), (0.5, False)])
def test_only_a_nearby_jump_is_found(distance, is_found, sign):
    def compute_value(params):
        return compute_distance(params) - (sign * (params[1] + 2) > distance)

    neighbor = run_search(RecordingObjective(compute_value))
    assert (neighbor is not None and compute_value(neighbor) < -0.99) == is_found


def test_descent_along_one_axis_only_is_found():
    objective = RecordingObjective(lambda w: 1e9 * abs(w - CENTER)[:2].sum() - abs(w[2] - 3))
    neighbor = run_search(objective)
    assert_array_equal(neighbor[:2], CENTER[:2])
    assert abs(neighbor[2] - 3) == pytest.approx(3 * RADII[-1])


def test_lowest_point_is_returned_only_below_the_threshold():
    objective = RecordingObjective(np.sum)
    neighbor = run_search(objective, threshold=2.0)
    assert_array_equal(neighbor, min(objective.points, key=np.sum))
    assert run_search(objective, threshold=neighbor.sum()) is None


def test_zero_parameters_are_moved():
    assert run_search(RecordingObjective(np.sum), np.zeros(3)).sum() < 0


def test_nan_is_not_a_lower_value():
    assert run_search(RecordingObjective(lambda _: np.nan)) is None


def test_evaluations_respect_the_work_limit():
    objective = RecordingObjective(compute_distance)
    run_search(objective, target_count=100_000)
    assert WORK_LIMIT / 2 < 100_000 * len(objective.points) <= WORK_LIMIT


def test_points_depend_only_on_the_seed():
    first, repeated, other = (
        run_search(RecordingObjective(np.sum), threshold=2.0, seed=seed) for seed in (1, 1, 2)
    )
    assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_point_on_two_jumps_is_moved_to_their_lower_side():
    objective = FirstOrderObjective(lambda w: 1 + (w[0] > 2) + (w[1] < 3), lambda w: 0 * w)
    point = move_off_jump(objective, np.array([2.0, 3.0, 0.0]))
    assert 2 - 1e-9 < point[0] < 2 - 1e-14
    assert 3 + 1e-14 < point[1] < 3 + 1e-9
    assert point[2] == 0
    assert_array_equal(move_off_jump(objective, np.array([1.0, 4.0, 0.0])), [1, 4, 0])
