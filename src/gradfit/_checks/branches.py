"""Find the branches of a function, and points on the sides of them that no seeded point reaches.

A branch compares two arrays. Their difference is its margin, and Newton's method on one element of
that finds a point across it.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit._checks.functions import CheckedFunction
from gradfit._checks.graph import Graph, format_location
from gradfit._checks.points import Point
from gradfit._tracing.primitives import LIBRARY_FUNCTIONS

MAX_SEARCHES = 8
MAX_RARE_POINTS = 3
MAX_ADDED_GUARD, MAX_GUARD_ERROR = 1.1e-6, 1e-2
MAX_RETREATS = 24
MIN_LOG_ARGUMENT = 1e-2
MAX_UNOBSERVED_GROWTH = 3
MAX_NEWTON_STEPS = 6
MAX_DIRECTIONS = 24
SMALL_GUARD, LARGE_GUARD = 1e-5, 15
"""A clip this near to 0 or 1, or this far out beside an exp, only protects against overflow."""

_CLIPS = {"max", "min", "maximum", "minimum", "fmax", "fmin", "clip", "clamp"}
_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_SIGNS = {"abs", "absolute", "fabs", "sign"}
_OBSERVED = {*_CLIPS, *_COMPARISONS, *_SIGNS, "log"}
_STABLE_FUNCTIONS = {*LIBRARY_FUNCTIONS, "softplus", "log_sigmoid", "softmax", "_softmax", "_var"}


class Branch(NamedTuple):
    description: str
    name: str
    margins: np.ndarray
    thresholds: np.ndarray


type _Observer = Callable[[np.ndarray], dict[object, Branch]]


class Coverage(NamedTuple):
    points: list[Point]
    unreached: list[str]
    """The branches of which no point reaches one side."""
    guard_error: float
    """The relative change in the gradient from a guard such as log(p + 1e-8), at most."""


def cover_branches(function: CheckedFunction, points: list[Point], dtype: np.dtype) -> Coverage:
    observe = _observe_jax(function) if function.traced else _observe_numpy(function)
    points = _leave_saturation(function, observe, points, dtype)
    observations, start = [observe(point.vector) for point in points], points[0].vector
    guard_error = _estimate_guard_error(observations)
    unreached, search_count = [], 0

    def reaches(seen: dict[object, Branch], key: object, side: int) -> bool:
        return key in seen and bool((side * seen[key].margins > 0).any())

    def generate_mirror_images(point: Point, key: object, side: int) -> Iterator[Point]:
        """One side of abs(r) < delta has two tails, and a point or two may reach only one."""
        for factor in (1, 2, 4):
            vector = (start - factor * (point.vector - start)).astype(dtype).astype(float)
            if reaches(observe(vector), key, side) and np.isfinite(function.value(vector)):
                yield Point(vector, point.radius, False)

    for (key, branch), side in product(list(observations[0].items()), (1, -1)):
        if branch.name in ("log", "add") or _is_guard(function, branch, side):
            continue
        pairs = zip(points, observations, strict=True)
        reaching, added = [point for point, seen in pairs if reaches(seen, key, side)], []
        if len(reaching) > MAX_RARE_POINTS or not (reaching or branch.margins.any()):
            continue
        if (search_count := search_count + 1) <= MAX_SEARCHES:
            if not reaching:
                added += islice(_search_side(function, observe, key, side, points[1:3], dtype), 1)
            for point in (*reaching, *added)[-1:]:
                added += islice(generate_mirror_images(point, key, side), 1)
        points, observations = points + added, observations + [observe(p.vector) for p in added]
        unreached += [branch.description] * (not (reaching or added))
    return Coverage(points, list(dict.fromkeys(unreached)), guard_error)


def _estimate_guard_error(observations: list[dict[object, Branch]]) -> float:
    branches = [branch for seen in observations for branch in seen.values()]
    smallest = min((b.margins.min() for b in branches if b.name == "log"), default=np.inf)
    constants = [abs(b.thresholds).max() for b in branches if b.name == "add"]
    guard = max((c for c in constants if c <= MAX_ADDED_GUARD), default=0.0)
    return float(min(MAX_GUARD_ERROR, 10 * guard / smallest)) if smallest > 0 else 0.0


def _leave_saturation(
    function: CheckedFunction, observe: _Observer, points: list[Point], dtype: np.dtype
) -> list[Point]:
    """Move each seeded point back to where no guard acts, and no log is of a tiny probability.

    There, log(p + 1e-12) or log(1 − p) is no longer the function that a derivation is about.
    """
    start, origin = points[0].vector, observe(points[0].vector)
    limit = MAX_UNOBSERVED_GROWTH * max(abs(function.value(point.vector)) for point in points[:2])

    # A NumPy function may take its logarithms where no array reports them.
    is_observed = function.has_autodiff or any(branch.name == "log" for branch in origin.values())

    def is_saturated(vector: np.ndarray) -> bool:
        if not is_observed and abs(function.value(vector)) > limit > 0:
            return True
        for key, branch in observe(vector).items():
            before = origin[key].margins if key in origin else branch.margins
            if branch.name == "log":
                if branch.margins.min() < min(MIN_LOG_ARGUMENT, before.min() / 10):
                    return True
            elif any(
                _is_guard(function, branch, side)
                and (side * branch.margins).max() > 0 >= (side * before).max()
                for side in (1, -1)
            ):
                return True
        return False

    def retreat(point: Point) -> Point:
        for factor in 0.6 ** np.arange(MAX_RETREATS):
            vector = (start + factor * (point.vector - start)).astype(dtype).astype(float)
            if not is_saturated(vector) and np.isfinite(function.value(vector)):
                return point._replace(vector=vector)
        return point

    return [points[0], *map(retreat, points[1:])]


def _is_guard(function: CheckedFunction, branch: Branch, side: int) -> bool:
    """A derivation leaves out such a clip, so its far side would only give a false alarm."""
    if branch.name not in _CLIPS:
        return False
    sizes = np.abs(branch.thresholds)
    is_small = np.all(
        (sizes > 0) & (np.minimum(sizes, np.abs(1 - sizes) + (sizes == 1)) <= SMALL_GUARD)
    )
    has_exp = any(e.primitive.name in ("exp", "logistic") for e in function.equations)
    is_large = np.all((sizes >= LARGE_GUARD) & (side * branch.thresholds > 0))
    return bool(is_small or (is_large and (has_exp or not function.traced)))


def _search_side(
    function: CheckedFunction,
    observe: _Observer,
    key: object,
    side: int,
    starts: list[Point],
    dtype: np.dtype,
) -> Iterator[Point]:
    for start in starts:
        vector, radius = start.vector, start.radius
        noise = np.random.RandomState(0).standard_normal((MAX_DIRECTIONS, len(vector)))
        directions = radius * (np.eye(len(vector)) if len(vector) <= MAX_DIRECTIONS else noise)
        for _ in range(MAX_NEWTON_STEPS):
            branch, *others = (observe(v).get(key) for v in (vector, *vector + 1e-4 * directions))
            if branch is None or any(
                o is None or len(o.margins) != len(branch.margins) for o in others
            ):
                break
            if (side * branch.margins > 0).any():
                if np.isfinite(function.value(vector)):
                    yield Point(vector, radius, False)
                break
            slopes = (np.array([o.margins for o in others if o]) - branch.margins) / 1e-4
            norms = np.linalg.norm(slopes, axis=0)
            distances = np.where(norms > 0, np.abs(branch.margins) / norms, np.inf)
            if not np.isfinite(distances[k := int(np.nan_to_num(distances, nan=np.inf).argmin())]):
                break
            # Go well across, but not through a narrow side, such as that of abs(r) < delta.
            depth = min(0.3 * norms[k], abs(branch.thresholds[k]) / 2 or np.inf)
            change = (side * depth - branch.margins[k]) * slopes[:, k] / norms[k] ** 2
            vector = (vector + change @ directions).astype(dtype).astype(float)


def _build_branch(name: str, location: str | None, operands: list[Any]) -> Branch:
    """The threshold is the operand with fewer elements, or zero."""
    first, second = (
        sorted(operands, key=np.size, reverse=True) if len(operands) > 1 else (*operands, 0)
    )
    if len(operands) > 1 and np.size(first) == np.size(second):
        first, second = operands
    first, second = (
        np.ravel(a)
        for a in np.broadcast_arrays(np.asarray(first, float), np.asarray(second, float))
    )
    label = "comparison" if name in _COMPARISONS else name
    description = f"the {label} at {location}" if location else f"a {label}"
    return Branch(description, name, first - second, second)


def _observe_jax(function: CheckedFunction) -> _Observer:
    if not any(e.primitive.name in _OBSERVED for e in function.equations):
        return lambda _: {}
    graph = Graph(
        function.call_on_leaves, function.split(function.start), _STABLE_FUNCTIONS.__contains__
    )
    nodes, has_log = {}, any(node.equation.primitive.name == "log" for node in graph.nodes)
    for node in graph.nodes:
        is_branch = node.equation.primitive.name in (_OBSERVED) - {"clamp"}
        is_guard = (
            has_log
            and node.equation.primitive.name == "add"
            and any(not graph.sources[k] and graph.types[k].size == 1 for k in node.operands)
        )
        if (is_branch or is_guard) and any(map(graph.is_differentiable, node.operands)):
            # Put the operand that depends on the parameters first.
            nodes[len(nodes)] = node, sorted(node.operands, key=lambda k: not graph.sources[k])

    @jax.jit
    def evaluate(leaves: list[jax.Array]) -> list[list[jax.Array]]:
        values = graph.evaluate(leaves, lambda _, operands: operands)
        return [[values[k] for k in operands] for _, operands in nodes.values()]

    def observe(vector: np.ndarray) -> dict[object, Branch]:
        results = zip(nodes.items(), evaluate(function.split(vector)) if nodes else [], strict=True)
        return {
            key: _build_branch(node.equation.primitive.name, node.location, operands)
            for (key, (node, _)), operands in results
        }

    return observe


def _observe_numpy(function: CheckedFunction) -> _Observer:
    """Pass arrays that report their comparisons. A function that converts them reports none."""

    def observe(vector: np.ndarray) -> dict[object, Branch]:
        calls: dict[object, list[Branch]] = {}

        def record(name: str, operands: list[Any]) -> None:
            frames, frame = [], inspect.currentframe()
            while frame := frame and frame.f_back:
                frames.append((frame.f_code.co_filename, frame.f_lineno))
            location = format_location(frames)
            for index, threshold in enumerate(operands[1:] or [0]):
                if threshold is not None:
                    branch = _build_branch(name, location, [operands[0], threshold])
                    calls.setdefault((name, location, index), []).append(branch)

        try:
            function.call_with(vector, lambda leaf: _Observed.wrap(np.array(leaf), record))
        except Exception:
            return {}
        return {
            key: Branch(*parts[0][:2], *(np.concatenate([p[k] for p in parts]) for k in (2, 3)))
            for key, parts in calls.items()
        }

    return observe


class _Observed(np.ndarray):
    """A float array that depends on the parameters."""

    record: Callable[[str, list[Any]], None]

    @staticmethod
    def wrap(value: Any, record: Callable[[str, list[Any]], None]) -> Any:
        if not (isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f"):
            return value
        observed = np.asarray(value).view(_Observed)
        observed.record = record
        return observed

    def __array_finalize__(self, parent: object) -> None:
        self.record = getattr(parent, "record", lambda *_: None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain, options = _strip((inputs, options))
        is_guard = ufunc is np.add and any(type(value) is float for value in inputs)
        if method == "__call__" and (ufunc.__name__ in _OBSERVED or is_guard):
            order = sorted(range(len(inputs)), key=lambda k: not isinstance(inputs[k], _Observed))
            self.record(ufunc.__name__, [plain[k] for k in order])
        return self.wrap(getattr(ufunc, method)(*plain, **options), self.record)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.clip:  # it calls the ufunc
            return super().__array_function__(func, types, args, kwargs)
        args, kwargs = _strip((args, kwargs))
        return self.wrap(func(*args, **kwargs), self.record)


def _strip(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.view(np.ndarray) if isinstance(a, _Observed) else a, tree)
