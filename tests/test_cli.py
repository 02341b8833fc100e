"""The `gradfit` command."""

import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradfit as gf
from gradfit.cli import main
from tests.oracles import add_intercept_column, run_numpy_descent, solve_lstsq


def find_table_row(output, label):
    """Return the cells of the comparison table's row whose first cell starts with `label`."""
    table = output.partition("steps to optimum")[2]
    return re.split(r"\s{2,}", re.search(rf"^{label}.*$", table, re.MULTILINE)[0])


def test_module_entry_point_prints_default_comparison():
    output = subprocess.check_output([sys.executable, "-m", "gradfit"], text=True)
    for label, status in [("baseline", "converged"), ("sgd", "stopped"), ("L-BFGS", "converged")]:
        assert find_table_row(output, label)[-1] == status
    assert all(text in output for text in ("momentum", "Adam", "3.12707"))


def test_history_flag_prints_every_step(capsys):
    main(["--optimizers", "sgd", "--rate", "1e-4", "--steps", "40", "--history"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line[:1].isdigit()]
    iterates, losses = run_numpy_descent(*gf.datasets.line(), 1e-4, 40)
    expected = np.c_[range(41), losses, iterates]
    assert_allclose(np.loadtxt(rows)[:, [0, 1, 3, 4]], expected, rtol=1e-5)


@pytest.mark.parametrize("dataset", gf.datasets.ALL)
def test_default_rate_is_stable_and_near_inverse_max_eigenvalue(dataset, capsys):
    main(["--dataset", dataset, "--optimizers", "sgd", "momentum", "nesterov"])
    output = capsys.readouterr().out
    x, y = gf.datasets.ALL[dataset]()
    design = add_intercept_column(x)
    max_eigenvalue = 2 * np.linalg.norm(design, 2) ** 2 / len(y)
    optimal_loss = np.mean((design @ solve_lstsq(x, y) - y) ** 2)

    assert "diverged" not in output
    assert float(find_table_row(output, "baseline")[1]) == pytest.approx(optimal_loss, rel=1e-5)
    for name in ("sgd", "momentum", "nesterov"):
        label, loss, *_, status = find_table_row(output, name)
        learning_rate = float(label.partition("rate ")[2])
        # The default is 1 / max_eigenvalue, rounded down to one significant digit.
        assert 0.5 <= learning_rate * max_eigenvalue <= 1
        assert status in ("converged", "stopped")
        # At that rate all three methods end at or below plain gradient descent's loss.
        assert float(loss) <= run_numpy_descent(x, y, learning_rate, 1000)[1][-1] * (1 + 1e-5)


@pytest.mark.parametrize("arguments", ["--steps -1", "--rate 0", "--rate nan", "--dataset iris"])
def test_invalid_argument_exits_with_usage_error(arguments, capsys):
    with pytest.raises(SystemExit) as error:
        main(arguments.split())
    assert error.value.code == 2
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_command_explains_run_applies_advice_and_saves_plot(capsys, tmp_path):
    main(["--steps", "15", "--plot", str(tmp_path / "overview.png")])
    output = capsys.readouterr().out
    assert "[ill_conditioned]" in output
    assert "converged after 15 steps" in output.partition("Following that advice")[2]
    assert (tmp_path / "overview.png").read_bytes().startswith(b"\x89PNG")
