"""Cases that combine a random problem with a mistake."""

import jax
import jax.numpy as jnp
import numpy as np

from .case import Case
from .mistakes import (
    Mistake,
    is_identifiable,
    list_applicable_mistakes,
    make_leaf_mistake,
    make_scaling_mistake,
)
from .problem import choose_option, sample_problem
from .trees import pack_leaves, unpack_leaves

CORRECT_CASE_COUNT = 190
AUTODIFF_CASE_COUNT = 12
# Family of mistakes: (expected kind, case count).
FAMILIES = {
    "sign": ("sign", 16),
    "factor": ("factor", 26),
    "transposed": ("transposed", 8),
    "swapped": ("swapped", 12),
    "missing": ("missing", 14),
    "shape": ("shape", 10),
    "model": ("wrong", 26),
    "loss": ("wrong", 24),
    "rows": ("wrong", 14),
    "penalty": ("wrong", 14),
    "entry": ("wrong", 14),
}
NO_MISTAKE = Mistake("correct")


@jax.custom_vjp
def negate_cotangent(z):
    return z


@jax.custom_jvp
def halve_tangent(z):
    return z


negate_cotangent.defvjp(lambda z: (z, None), lambda _, cotangent: (-cotangent,))
halve_tangent.defjvps(lambda tangent, output, z: tangent / 2)


def build_case(rng, name, problem, kind, mistake=NO_MISTAKE, objective=None):
    """Sample the dtype, the array type, and whether the data are arguments or a closure."""
    dtype = choose_option(rng, (np.float32, np.float64))
    to_array = choose_option(rng, (np.asarray, jnp.asarray))
    uses_python_floats, uses_closure = rng.random(2) < 0.3

    def cast_array(array):
        return to_array(np.asarray(array, dtype) if np.asarray(array).dtype.kind == "f" else array)

    point = {
        key: float(leaf) if uses_python_floats and np.ndim(leaf) == 0 else cast_array(leaf)
        for key, leaf in problem.point.items()
    }
    data = cast_array(problem.x), cast_array(problem.y)
    objective = objective or problem.compute_objective

    def compute_objective(params, *args):
        return objective(unpack_leaves(problem.layout, point, params), *(args or data))

    def compute_gradient(params, *args):
        leaves = unpack_leaves(problem.layout, point, params)
        gradient = problem.compute_gradient(
            leaves, *(args or data), problem.style, mistake.derivation_error
        )
        return pack_leaves(problem.layout, mistake.transform(gradient))

    tags = dtype.__name__ + "-floats" * bool(uses_python_floats) + "-closure" * bool(uses_closure)
    params, args = pack_leaves(problem.layout, point), () if uses_closure else data
    name = f"{name}-{problem.label}-{tags}"
    return Case(name, compute_objective, compute_gradient, params, args, kind)


def sample_incorrect_case(rng, index, family, kind):
    while True:
        problem = sample_problem(rng)
        mistakes = list_applicable_mistakes(rng, problem, family)
        if mistakes and is_identifiable(
            rng, problem, mistake := choose_option(rng, mistakes), kind
        ):
            return build_case(rng, f"{family}{index}-{mistake.name}", problem, kind, mistake)


def sample_autodiff_case(rng, index):
    """Return a case whose manual gradient is correct, and whose autodiff gradient is not."""
    while True:
        problem = sample_problem(rng)
        key = choose_option(rng, list(problem.point))
        custom_rule = (None, negate_cotangent, halve_tangent)[index % 3]
        if custom_rule:
            effect = make_scaling_mistake("custom_rule", 0.5)
        else:
            effect = make_leaf_mistake("stop_gradient", key, lambda leaf: 0 * leaf)
        is_well_scaled = problem.penalty == "unpenalized" and "-unit-" in problem.label
        if is_well_scaled and is_identifiable(rng, problem, effect, "autodiff"):
            break

    def compute_objective(params, x, y):
        if custom_rule:
            return problem.compute_objective(params, x, y, custom_rule)
        return problem.compute_objective({**params, key: jax.lax.stop_gradient(params[key])}, x, y)

    name = f"autodiff{index}-{custom_rule.__name__ if custom_rule else effect.name}"
    return build_case(rng, name, problem, "autodiff", objective=compute_objective)


def generate_composed_cases(rng):
    for index in range(CORRECT_CASE_COUNT):
        yield build_case(rng, f"correct{index}", sample_problem(rng), None)
    for family, (kind, case_count) in FAMILIES.items():
        for index in range(case_count):
            yield sample_incorrect_case(rng, index, family, kind)
    for index in range(AUTODIFF_CASE_COUNT):
        yield sample_autodiff_case(rng, index)
