"""The package's import structure, and the global effects of importing it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import gradfit as gf
from tests.helpers import normalize_whitespace

SOURCE_DIRECTORY = Path(gf.__file__).parent
LAYERS = [
    {"core"},
    {"_formatting", "_reports", "_progress", "_exceptions", "_dtypes", "_sharding", "_scope"},
    {"_threads", "_bounds"},
    {"_validation", "_pytree", "_parameters", "_loss_declarations"},
    {"models", "losses", "penalties", "datasets"},
    {"_tracing"},
    {"problem", "_problem_rows", "_function_problem", "_labels", "_formula"},
    {"_traced_problem"},
    {"results"},
    {"_linalg"},
    {"_solvers"},
    {"_descent"},
    {"_checks"},
    {"_inference"},
    {"_diagnostics"},
    {"plot"},
    {"cli", "course", "sklearn", "_estimator_state", "testing", "__init__", "__main__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run_python(script, **variables):
    """Return the output of `script` in a new interpreter with these environment variables."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    command = [sys.executable, "-W", "error", "-c", script]
    return subprocess.check_output(command, env=inherited | variables, text=True).strip()


def test_no_module_imports_a_higher_layer():
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        importer = path.relative_to(SOURCE_DIRECTORY).parts[0].removesuffix(".py")
        for name in iterate_imports(path):
            package, imported, *_ = [*name.split("."), "__init__"]
            if package == "gradfit":
                assert LAYER_INDEX[imported] <= LAYER_INDEX[importer], f"{path} imports {name}"
            assert package != "matplotlib" or importer == "plot", f"{path} imports {name}"


def test_core_is_under_300_lines_and_imports_only_jax_and_optax():
    paths = list((SOURCE_DIRECTORY / "core").rglob("*.py"))
    assert 0 < sum(len(path.read_text(encoding="utf-8").splitlines()) for path in paths) < 300
    allowed_packages = {"jax", "optax", *sys.stdlib_module_names}
    for name in (name for path in paths for name in iterate_imports(path)):
        assert name.split(".")[0] in allowed_packages or name.startswith("gradfit.core.")


def test_no_module_shadows_an_exported_function():
    function_names = {name for name in gf.__all__ if callable(getattr(gf, name))}
    assert function_names.isdisjoint(path.stem for path in SOURCE_DIRECTORY.iterdir())


def test_enabling_float64_is_the_only_global_effect():
    script = """
import jax, optax, sys
jax_config = dict(jax.config.values)
import gradfit as gf
gf.fit(gf.Problem(*gf.datasets.line()), optax.adam(0.1)).status
print([key for key, value in jax_config.items() if jax.config.values[key] != value])
print([name for name in ("matplotlib", "pandas", "polars") if name in sys.modules])

import matplotlib.pyplot
matplotlib.use("agg")
rc_params = dict(matplotlib.rcParams)
import gradfit.plot
print([key for key, value in rc_params.items() if matplotlib.rcParams[key] != value])
"""
    assert run_python(script).splitlines() == ["['jax_enable_x64']", "[]", "[]"]


def test_fits_converge_with_float64_disabled():
    script = """
import gradfit as gf, numpy as np, optax
x, y = gf.datasets.line()
custom = dict(model=lambda p, x: p[1] * x + p[0], init=(0, 0), loss=lambda p, y: (p - y) ** 2)
for arguments in ({}, custom, dict(custom, weights=np.full(100, 2))):
    problem = gf.Problem(x, y, **arguments)
    optimizers = {"sgd": gf.sgd(0.1), "lbfgs": optax.lbfgs()}
    comparison = gf.compare(problem, optimizers, standardize=True)
    for fit in (comparison.baseline, *comparison.fits.values()):
        assert fit.history.vectors.dtype == np.float32 and fit.status == "converged", fit
        np.testing.assert_allclose(fit.history.vectors[-1], np.polyfit(x, y, 1)[::-1], rtol=1e-2)
    assert gf.fit(problem, gf.sgd(1e-4), batch_size=10).status == "stopped"
huber_problem = gf.Problem(x, y, loss=lambda p, y: optax.huber_loss(p, y, delta=20.0))
assert gf.fit(huber_problem, optax.lbfgs(), steps=50, standardize=True).status == "converged"
assert gf.fit(huber_problem, gf.sgd(1e-4)).status == "stopped"
print(comparison)
"""
    assert "float32 accuracy" in normalize_whitespace(run_python(script, JAX_ENABLE_X64="0"))
