"""Compare a manual gradient with its reference, and report each mistake once."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from gradfit._checks import classification
from gradfit._checks.finite_differences import Differences, Discrepancy
from gradfit._checks.functions import CheckedFunction, ManualGradient, copy_array
from gradfit._checks.merging import merge_mistakes
from gradfit._checks.mistakes import Check, Mistake
from gradfit._checks.points import Point, group_leaves
from gradfit._checks.sampling import MAX_GROUPS, GradientSamples, sample_gradients
from gradfit._formatting import format_count, format_list, format_number
from gradfit._reports import Report, Table

MAX_PRINTED_ELEMENTS = 4
MAX_DISCREPANCIES = 6


class Taylor(NamedTuple):
    """|f(θ + hv) − f(θ) − h g·v| by step h: it falls as h² if g is right, and as h if not."""

    step: np.ndarray
    autodiff: np.ndarray
    """For a NumPy function, with the slope from finite differences."""
    manual: np.ndarray | None


@dataclass(frozen=True, eq=False, repr=False)
class GradientCheck(Check):
    """The `mistakes` in a derivative, each reported once. It is `ok` if there are none."""

    taylor: Taylor
    summary: str
    entries: dict[str | None, Table]
    """For a leaf whose mistake has no better name, its worst elements side by side."""
    notes: tuple[str, ...] = ()
    """What is no mistake but should be known, such as a branch that no point reached."""
    subject: str = "gradient"
    has_autodiff: bool = True
    _worst_elements: dict[str | None, tuple[Point, list[int]]] = field(default_factory=dict)

    @staticmethod
    def from_mistake(mistake: Mistake, subject: str) -> GradientCheck:
        """For a derivative whose shape leaves no values to compare."""
        taylor = Taylor(np.empty(0), np.empty(0), None)
        return GradientCheck((mistake,), taylor, "Its values were not compared.", {}, (), subject)

    def _build_report(self) -> Report:
        parts: list[str | Table] = []
        for mistake in self.mistakes:
            parts.append(f"{mistake.kind}: {mistake.message}")
            parts += [self.entries[leaf] for leaf in mistake.leaves[:2] if leaf in self.entries]
        outcome = "is right" if self.ok else f"has {format_count(len(self.mistakes), 'mistake')}"
        return Report(f"The {self.subject} {outcome}", [*parts, *self.notes, self.summary])


@np.errstate(all="ignore")
def compare_gradients(
    function: CheckedFunction, gradient: Callable[..., object] | None
) -> GradientCheck:
    if not np.isfinite(value := function.base_value(function.start)):
        raise ValueError(f"fn is {value} at params. Check at a point inside its domain.")
    manual = None if gradient is None else ManualGradient(gradient, function)
    mistakes, tables = list[Mistake](), dict[str | None, Table]()
    worst = dict[str | None, tuple[Point, list[int]]]()
    if unexpected_parts := manual is not None and manual.unexpected_parts:
        part = unexpected_parts[0]
        message = f"The gradient must have the structure of params, but it returned {part}."
        mistakes.append(Mistake("shape", message, "params"))

    samples, leaves = sample_gradients(function, manual), list(function.layout.slices.items())
    values = {function.base_value(point.vector) for point in samples.points}
    if (
        len(values) == 1
        and function.base is function
        and function.problem is None
        and np.nan_to_num(samples.manual).any()
    ):
        raise ValueError(
            f"fn is {value:g} at every point, so it does not depend on params. If it reads the "
            "weights from an object, copy params into that first: model.params.update(params)."
        )
    discrepancies = _test_autodiff(function, samples) if function.has_autodiff else []
    is_suspect = ((samples.errors > 1) | ~np.isfinite(samples.manual)).any(axis=0)
    is_suspect[[discrepancy.parameter_index for discrepancy in discrepancies]] = True
    suspects = [index for index, (_, part) in enumerate(leaves) if is_suspect[part].any()]
    for index in suspects:
        name, leaf = leaves[index]
        own = [d for d in discrepancies if leaf.start <= d.parameter_index < leaf.stop]
        mistake, own = _check_leaf(function, samples, index, suspects, own)
        if mistake and not (unexpected_parts and mistake.kind == "missing"):
            mistakes.append(mistake)
            if own or mistake.kind == "wrong":
                tables[name], worst[name] = _tabulate_worst_elements(function, samples, leaf, own)
    refuted = {function.layout.locate_element(d.parameter_index)[0] for d in discrepancies}
    mistakes = merge_mistakes(function, samples, mistakes, refuted)
    shown = {leaf for m in mistakes if m.kind == "wrong" or m.leaf in refuted for leaf in m.leaves}

    references = "autodiff and " * bool(manual and function.has_autodiff) + "finite differences"
    summary = (
        f"Checked {format_count(function.layout.size, 'parameter')} against {references}, at the "
        f"given point and {len(samples.points) - 1} around it"
        f"{', to float32 accuracy' * samples.uses_float32}."
    )
    notes = [
        f"No point reached one side of {format_list(samples.unreached, 4)}, so that side is "
        "unchecked. To check it, pass params that reach it."
    ] * bool(samples.unreached)
    taylor = _compute_taylor_remainders(function, samples)
    with suppress(Exception):  # a model that stores its parameters is left with the given ones
        function.base.call_with(function.start, copy_array)
    return GradientCheck(
        tuple(mistakes),
        taylor,
        summary,
        {name: table for name, table in tables.items() if name in shown},
        tuple(notes),
        has_autodiff=function.has_autodiff,
        _worst_elements=worst,
    )


def reword_check(check: GradientCheck, subject: str, column: str | None = None) -> GradientCheck:
    """Report on another derivative that was compared as a gradient, titling it `column`."""

    def reword(text: str) -> str:
        text = text.replace("The gradient for predictions", "The gradient").replace(
            " It affects predictions.", ""
        )
        text = text.replace(
            ", and return the gradient itself, not the descent step",
            "" if subject != "gradient" else ", and return the gradient itself",
        )
        return re.sub(r"(?<=he |ur )gradient(s?)", rf"{subject}\1", text)

    titles = {"your gradient": f"your {column or subject}"}
    return replace(
        check,
        mistakes=tuple(replace(m, message=reword(m.message)) for m in check.mistakes),
        entries={
            k: t._replace(header=[titles.get(h, h) for h in t.header])
            for k, t in check.entries.items()
        },
        subject=subject,
    )


def _test_autodiff(function: CheckedFunction, samples: GradientSamples) -> list[Discrepancy]:
    """Test first the elements where the manual gradient differs, and then all of them."""
    layout, found, errors = function.layout, dict[tuple[int, int], Discrepancy](), samples.errors
    parts = group_leaves(layout, MAX_GROUPS)
    for k, point in enumerate(samples.points):
        differences, gradient = Differences(function, point), samples.reference[k]
        for part in parts:
            indices, part_errors = np.arange(part.start, part.stop), errors[k, part]
            disputed = np.argsort(-part_errors)[: min(MAX_DISCREPANCIES, np.sum(part_errors > 1))]
            groups = [indices[[element]] for element in disputed]
            # The given point may be on a kink, and an overflow far from it is no mistake.
            if k and len(indices) and (point.is_near or np.isfinite(gradient[part]).all()):
                is_small = len(indices) <= MAX_GROUPS and layout.size <= 4 * MAX_GROUPS
                groups += list(indices[:, None]) if is_small else [indices]
            refuted = (item for group in groups for item in differences.bisect(group, gradient))
            for index, estimate in islice(refuted, MAX_DISCREPANCIES):
                found[k, index] = Discrepancy(k, index, estimate.value, estimate.error)
    return list(found.values())


def _check_leaf(
    function: CheckedFunction,
    samples: GradientSamples,
    leaf_index: int,
    suspects: list[int],
    discrepancies: list[Discrepancy],
) -> tuple[Mistake | None, list[Discrepancy]]:
    name, leaf = list(function.layout.slices.items())[leaf_index]
    mistake = (
        classification.classify_leaf(function, samples, leaf_index, suspects)
        if samples.returned
        else None
    )
    if mistake and not np.isfinite(samples.manual[0, leaf]).all():
        return mistake, []  # there are no numbers to compare
    if discrepancies:
        return classification.classify_discrepancies(
            function, samples, name, discrepancies
        ), discrepancies
    if not samples.returned and not np.isfinite(samples.reference[0, leaf]).all():
        cause = classification.describe_nan_cause(function, function.start)
        mistake = Mistake(
            "not_finite", f"The gradient for {name} is not finite here. {cause}", name
        )
    return mistake, []


def _tabulate_worst_elements(
    function: CheckedFunction,
    samples: GradientSamples,
    leaf: slice,
    discrepancies: list[Discrepancy],
) -> tuple[Table, tuple[Point, list[int]]]:
    if discrepancies:
        k = discrepancies[0].point_index
        derivatives = {d.parameter_index: d.derivative for d in discrepancies if d.point_index == k}
        indices = list(derivatives)
    else:
        derivatives, errors = {}, samples.errors[:, leaf]
        k = int(np.argmax((errors > 1).any(axis=1)))  # the given point, if the mistake shows there
        indices = leaf.start + np.argsort(-errors[k])[: np.sum(errors[k] > 1)]
    columns = {f"value {classification.format_point(k)}": samples.points[k].vector}
    columns |= {"your gradient": samples.manual[k]} if samples.returned else {}
    columns[function.reference_name] = samples.reference[k]
    shown = {**columns, "finite differences": derivatives} if derivatives else columns
    rows = [
        [function.get_name(index), *(format_number(column[index], 8) for column in shown.values())]
        for index in indices[:MAX_PRINTED_ELEMENTS]
    ]
    return Table(["parameter", *shown], rows), (
        samples.points[k],
        list(indices[:MAX_PRINTED_ELEMENTS]),
    )


def _compute_taylor_remainders(function: CheckedFunction, samples: GradientSamples) -> Taylor:
    # The given point may hide a mistake, so use the other point at which the error is largest.
    k = min(len(samples.points) - 1, max(1, int(samples.errors.max(axis=1).argmax())))
    point, steps = samples.points[k], np.logspace(-1, -8, 15)
    differences = np.nan_to_num(samples.manual[k] - samples.reference[k])
    signs = np.random.RandomState(0).choice([-1, 1], len(differences))
    direction = point.radius * np.where(samples.errors[k] > 1, np.sign(differences), signs)
    changes = np.array([function.value(point.vector + step * direction) for step in steps])
    changes -= function.value(point.vector)
    slope = (
        samples.reference[k] @ direction
        if function.has_autodiff
        else Differences(function, point).estimate(direction).value
    )
    reference, manual = (
        np.abs(changes - steps * s) for s in (slope, samples.manual[k] @ direction)
    )
    return Taylor(steps, reference, manual if samples.returned else None)
