"""Expansion of a model into cases over backends, dtypes, initialisations and slips."""

import re
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .sampling import Sampler
from .schema import Case
from .source import apply_slip, find_step_lines

# (initialization, precision). "float32" has float32 inputs; "cast" also casts them on each call.
RIGHT_VARIANTS = {
    "gradient": (
        ("generic", "float64"),
        ("zero", "float64"),
        ("small", "float64"),
        ("unscaled", "float64"),
        ("generic", "float32"),
        ("generic", "cast"),
        ("small", "float32"),
    ),
    "objective": (("generic", "float64"), ("zero", "float64"), ("generic", "float32")),
}
WRONG_PRECISIONS = ("float64",) * 6 + ("float32", "cast")


def cast_to_float32(xp, tree):
    """Convert the floating-point leaves of `tree` to float32 arrays of the module `xp`."""

    def cast_leaf(leaf):
        array = xp.asarray(leaf)
        return array.astype(xp.float32) if xp.issubdtype(array.dtype, xp.floating) else array

    return jax.tree.map(cast_leaf, tree)


def add_float32_casts(xp, function):
    def call_in_float32(params, *rest, **kwargs):
        return function(*cast_to_float32(xp, (params, *rest)), **kwargs)

    return call_in_float32


def combine_value_and_gradient(forward, derivative):
    def compute_value_and_gradient(params, *rest, **kwargs):
        return forward(params, *rest, **kwargs), derivative(params, *rest, **kwargs)

    return compute_value_and_gradient


def build_case(model, name, backend, initialization, precision, slip):
    xp, forward = (jnp, model.jax_forward) if backend == "jax" else (np, model.numpy_forward)
    derivative = partial(apply_slip(model.derivative, slip) if slip else model.derivative, xp)
    args, kwargs = model.make_inputs(Sampler(name, initialization))
    if precision != "float64":
        args = cast_to_float32(np, args)
    args = jax.tree.map(xp.asarray, args)
    if precision == "cast":
        forward, derivative = add_float32_casts(xp, forward), add_float32_casts(xp, derivative)
    if backend == "numpy" and model.kind == "gradient" and zlib.crc32(name.encode()) % 100 < 35:
        return combine_value_and_gradient(forward, derivative), True, args, kwargs
    return forward, derivative, args, kwargs


def make_case(model, backend, initialization, precision, slip=None):
    label = re.sub(r"\W+", "_", slip.description.lower()).strip("_") if slip else "right"
    name = f"{model.name}-{label}-{backend}-{initialization}-{precision}"
    has_lines = slip is not None and backend == "jax"
    return Case(
        name=name,
        family=model.family,
        kind=model.kind,
        backend=backend,
        dtype="float64" if precision == "float64" else "float32",
        is_right=slip is None,
        slip=slip.description if slip else None,
        lines=find_step_lines(model.jax_forward, slip.steps) if has_lines else frozenset(),
        build=partial(build_case, model, name, backend, initialization, precision, slip),
    )


def make_cases(model):
    """Yield the right cases, a JAX case for each slip and a NumPy case for every second slip."""
    backends = ("jax", "numpy") if model.jax_forward else ("numpy",)
    variants = RIGHT_VARIANTS[model.kind]
    for backend in backends:
        for initialization, precision in variants if model.jax_forward else variants[:5]:
            yield make_case(model, backend, initialization, precision)
    for index, slip in enumerate(model.slips):
        for backend in backends if index % 2 == 0 else backends[:1]:
            checksum = zlib.crc32(f"{model.name} {slip.description} {backend}".encode())
            precision = WRONG_PRECISIONS[checksum % len(WRONG_PRECISIONS)]
            yield make_case(model, backend, "generic", precision, slip)
