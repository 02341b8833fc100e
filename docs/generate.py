"""Remake the derived files: the notebooks of the lessons, and the picture in the README."""

from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import optax

import gradfit as gf

ROOT = Path(__file__).parents[1]
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def write_notebooks() -> None:
    for lesson in (ROOT / "tutorials").glob("*.py"):
        notebook = jupytext.read(lesson)
        notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
        for number, cell in enumerate(notebook.cells):
            cell.update(id=f"cell-{number}", metadata={})  # random ids would change every time
        jupytext.write(notebook, ROOT / "tutorials" / "notebooks" / f"{lesson.stem}.ipynb")


def draw_picture() -> None:
    optimizers = {
        "by hand": gf.sgd(1e-4),
        "momentum": optax.sgd(1e-4, momentum=0.9),
        "Adam": optax.adam(0.1),
    }
    comparison = gf.compare(gf.Problem(*gf.datasets.line()), optimizers, steps=2000)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.7), layout="constrained")
    gf.plot.landscape(comparison, left)
    gf.plot.convergence(comparison, right)
    figure.savefig(ROOT / "docs" / "comparison.png", dpi=110)


if __name__ == "__main__":
    write_notebooks()
    draw_picture()
