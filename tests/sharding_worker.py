"""Fit sharded rows in a process with several devices. `test_sharding` runs this as a program."""

import argparse
import contextlib
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gradfit as gf
from tests.oracles import get_coefficients, solve_lstsq


def make_data():
    rng = np.random.RandomState(0)
    x = rng.randn(6000, 3) * [1, 3, 0.5] + [0, 20, -1]
    y = x @ [1.5, -2, 0.7] + 4 + rng.randn(len(x))
    return x, y, rng.randint(0, 3, len(x))


def compute_results(put_array):
    """Make every call that accepts device-resident rows. `put_array` transfers one array."""
    x, y, weights = make_data()
    problem = gf.Problem(put_array(x), put_array(y))
    weighted = problem.replace(
        y=put_array(np.where(weights == 0, 1e12, y)), weights=put_array(weights)
    )
    custom = problem.replace(
        model=lambda p, x: x @ p[1] + p[0], loss=lambda p, y: (p - y) ** 2, init=(0, np.zeros(3))
    )
    huber = problem.replace(loss=lambda p, y: optax.huber_loss(p, y), weights=weights)
    nonlinear = problem.replace(model=lambda p, x: p[0] * jnp.exp(p[1] * x[:, 1]), init=[-10, 0.05])
    with warnings.catch_warnings(action="ignore", category=gf.SingularWarning):
        rank_deficient_fit = gf.normal_equation(problem.replace(x=put_array(x[:, [0, 1, 2, 0]])))
    fits = {
        "normal_equation": gf.normal_equation(problem),
        "two_outputs": gf.normal_equation(problem.replace(y=np.column_stack([y, y**2]))),
        "float32": gf.normal_equation(problem.replace(x=put_array(x.astype(np.float32)))),
        "weighted_ridge": gf.normal_equation(weighted.replace(penalty=gf.penalties.ridge(0.1))),
        "custom_functions": gf.normal_equation(custom),
        "rank_deficient": rank_deficient_fit,
        "descent": gf.fit(weighted, gf.sgd(0.2), steps=200, standardize=True),
        "custom_loss_descent": gf.fit(huber, optax.adam(0.1), steps=30),
        "minibatches": gf.fit(
            weighted.replace(weights=weights + 1, y=y), gf.sgd(1e-3), batch_size=64
        ),
        "huber": gf.solve(huber),
        "lasso": gf.solve(problem.replace(penalty=gf.penalties.lasso(1))),
        "mae": gf.solve(problem.replace(loss=gf.losses.mae)),
        "nonlinear": gf.solve(nonlinear),
        "baseline": gf.compare(huber, {"sgd": gf.sgd(1e-3)}, steps=5).baseline,
    }
    return {
        name: {"params": fit.history.vectors[-1].tolist(), "status": str(fit.status)}
        for name, fit in fits.items()
    }


@contextlib.contextmanager
def forbid_gathering():
    """Raise if the host reads a sharded array of 100 or more elements."""
    array_type = type(jnp.zeros(1))
    original_property = array_type._value

    def get_checked_value(array):
        assert array.is_fully_replicated or array.size < 100, f"gathered {array.shape}"
        return original_property.fget(array)

    array_type._value = property(get_checked_value)
    try:
        yield
    finally:
        array_type._value = original_property


def compute_sharded_results(mesh_mode):
    """`mesh_mode` is the axis type, "auto" or "explicit", or "current" for `jax.set_mesh`."""
    axis_type = AxisType.Auto if mesh_mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))
    row_sharding = NamedSharding(mesh, PartitionSpec("rows"))
    mesh_context = jax.set_mesh(mesh) if mesh_mode == "current" else contextlib.nullcontext()
    with mesh_context, forbid_gathering():
        results = compute_results(lambda array: jax.device_put(array, row_sharding))
        problem = gf.Problem(jax.device_put(np.arange(8.0), row_sharding), np.arange(8.0))
        assert gf.fit(problem, gf.sgd(0.01)).loss_on(problem.x, problem.y) < 1e-6
        if jax.process_count() == 1 and mesh_mode != "current":  # See docs/devices.md.
            assert jax.jit(jax.grad(problem.objective))(problem.init)["intercept"] == -7
        with np.testing.assert_raises_regex(Exception, "gathered|non-addressable"):
            np.asarray(jax.device_put(np.zeros(400), row_sharding))
    return results


def check_host_rows():
    """Assert that `solve` and `fit` accept host rows while several processes are connected."""
    x, y, _ = make_data()
    problem = gf.Problem(x, y)
    for fit in (gf.solve(problem), gf.fit(problem, gf.sgd(0.2), steps=200, standardize=True)):
        np.testing.assert_allclose(get_coefficients(fit), solve_lstsq(x, y), rtol=1e-7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("modes", nargs="+", choices=["host", "auto", "explicit", "current"])
    parser.add_argument("--distributed", nargs=3, type=int, metavar=("PORT", "COUNT", "INDEX"))
    args = parser.parse_args()
    if args.distributed:
        port, process_count, process_index = args.distributed
        jax.distributed.initialize(f"127.0.0.1:{port}", process_count, process_index)
        check_host_rows()
    assert jax.device_count() == 4
    results = {
        mode: compute_results(np.asarray) if mode == "host" else compute_sharded_results(mode)
        for mode in args.modes
    }
    args.output_path.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
