"""The `gradfit` command: compare optimisers with the exact answer on a bundled dataset."""

import argparse
import contextlib
from collections.abc import Callable, Sequence

import optax

import gradfit as gf
from gradfit._descent.spectrum import compute_initial_curvature
from gradfit._formatting import format_count, format_number, round_down
from gradfit._reports import Report, render_text
from gradfit._traced_problem import trace_problem

OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": gf.sgd,
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "nesterov": lambda rate: optax.sgd(rate, momentum=0.9, nesterov=True),
    "adam": optax.adam,
    "adagrad": optax.adagrad,
    "rmsprop": optax.rmsprop,
    "lbfgs": lambda _: optax.lbfgs(),
}
GRADIENT_PROPORTIONAL = ("sgd", "momentum", "nesterov")
"""Their steps are proportional to the gradient, so the curvature sets their stable rate."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    if args.steps < 0:
        parser.error("--steps must be 0 or more")
    if args.rate is not None and not 0 < args.rate < float("inf"):
        parser.error("--rate must be a finite number above 0")

    x, y = gf.datasets.ALL[args.dataset]()
    problem = gf.Problem(x, y, feature_names=gf.datasets.feature_names(args.dataset))
    curvature = compute_initial_curvature(trace_problem(problem), args.standardize)
    stable_rate = round_down(1 / curvature, 1)
    runs, labels = {}, {}
    for name in args.optimizers:
        rate = args.rate or (stable_rate if name in GRADIENT_PROPORTIONAL else 0.1)
        label = {"sgd": "sgd by hand", "lbfgs": "L-BFGS", "adam": "Adam"}.get(name, name)
        labels[name] = label if name == "lbfgs" else f"{label}, rate {format_number(rate)}"
        runs[labels[name]] = OPTIMIZERS[name](rate)
    comparison = gf.compare(problem, runs, steps=args.steps, standardize=args.standardize)

    if args.plot is not None:
        try:
            gf.plot.overview(comparison).savefig(args.plot)
        except (OSError, ValueError) as error:
            parser.error(f"--plot cannot save {args.plot}: {error}")

    blocks = [f"The {args.dataset} dataset, {format_count(args.steps, 'step')} from zero."]
    blocks.append(repr(comparison.baseline))
    for label, run in comparison.fits.items() if args.history else ():
        blocks.append(render_text(Report(f"Step by step: {label}", [run.history.table()])))
    with contextlib.suppress(BrokenPipeError):  # as with `gradfit --history | head`
        print(*blocks, comparison, sep="\n\n", flush=True)
        label = labels.get("sgd") or next(iter(labels.values()))
        explanation = gf.explain(comparison.fits[label])
        print(f"\nWhat happened to {label}?", explanation, sep="\n\n", flush=True)
        if explanation.advice is not None:
            advised_run = gf.fit(problem, **explanation.advice)
            print("\nFollowing that advice:", advised_run, sep="\n\n", flush=True)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradfit",
        description="Fit a bundled dataset by descent, and compare with the exact answer.",
        epilog="example: gradfit --optimizers sgd --rate 1e-4 --steps 15 --history",
    )
    parser.add_argument("--dataset", choices=gf.datasets.ALL, default="line", help="default: line")
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=OPTIMIZERS,
        default=["sgd", "momentum", "adam", "lbfgs"],
        metavar="NAME",
        help=f"any of {', '.join(OPTIMIZERS)} (default: sgd momentum adam lbfgs)",
    )
    parser.add_argument(
        "--rate",
        type=float,
        help="the learning rate (default: a stable one for sgd, momentum and nesterov, and 0.1 "
        "for the others; lbfgs finds its own)",
    )
    parser.add_argument("--steps", type=int, default=1000, help="updates to make (default: 1000)")
    parser.add_argument("--standardize", action="store_true", help="centre and scale the features")
    parser.add_argument("--history", action="store_true", help="print each run step by step")
    parser.add_argument("--plot", metavar="FILE", help="save an overview, such as overview.png")
    return parser
