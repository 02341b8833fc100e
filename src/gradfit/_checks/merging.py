"""Join the leaves that one mistake reaches, and say where in the function it is."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradfit._checks.functions import CheckedFunction
from gradfit._checks.location import Diagnosis, Locator
from gradfit._checks.mistakes import Mistake
from gradfit._checks.sampling import GradientSamples
from gradfit._formatting import format_list, format_number

MAX_SEPARATE_SEARCHES = 12
FACTOR_TOLERANCE = 1e-3
_SIGN_REMEDY = (
    "Check prediction − target against target − prediction, and return the gradient itself, not "
    "the descent step."
)
_FACTOR_REMEDY = "Look for a constant that is missing, or applied twice."
_WRONG_REMEDY = (
    "Look for a missing term, a missing factor of the chain rule, or an error in one branch."
)


def merge_mistakes(
    function: CheckedFunction,
    samples: GradientSamples,
    mistakes: Sequence[Mistake],
    refuted: Collection[str],
) -> list[Mistake]:
    """`refuted` names the leaves for which autodiff itself is wrong, and so can locate nothing."""
    mistakes, names = list(dict.fromkeys(mistakes)), list(function.layout.slices)
    indices = {name: index for index, name in enumerate(names)}
    search = _Search(function, samples, indices, can_locate=bool(samples.returned) and not refuted)
    numeric = [
        m for m in mistakes if m.kind in ("sign", "factor", "wrong") and m.leaf not in refuted
    ]
    merged = [search.add_location(m) for m in mistakes if m not in numeric]
    if len(groups := _group_by_factor(numeric)) > 1 and (diagnosis := search.locate(numeric)):
        merged.append(_build_mistake(function, samples, numeric, diagnosis))
    else:
        for group in groups:
            merged += [_build_mistake(function, samples, *pair) for pair in search.split(group)]
    return sorted(merged, key=lambda mistake: indices.get(mistake.leaf or "", -1))


class _Search:
    def __init__(
        self,
        function: CheckedFunction,
        samples: GradientSamples,
        indices: dict[str, int],
        can_locate: bool,
    ) -> None:
        self._arguments, self._indices = (function, samples), indices
        self._can_locate, self._locator = can_locate and function.traced is not None, None

    def locate(self, group: Sequence[Mistake]) -> Diagnosis | None:
        try:
            return (locator := self._get_locator()) and locator.locate(self._list_leaves(group))
        except TypeError, NotImplementedError:  # forward mode cannot pass a custom_vjp
            return None

    def split(
        self, group: Sequence[Mistake]
    ) -> Iterator[tuple[Sequence[Mistake], Diagnosis | None]]:
        """Yield the leaves of each mistake, with what is known of it."""
        if diagnosis := self.locate(group):
            yield group, diagnosis
            return
        parts: dict[tuple[object, ...], tuple[list[Mistake], Diagnosis]] = {}
        rest, is_searched = [], 1 < len(group) <= MAX_SEPARATE_SEARCHES
        for mistake in group:
            if diagnosis := self.locate([mistake]) if is_searched else None:
                key = diagnosis.kind, diagnosis.location, format_number(diagnosis.factor or 0, 3)
                parts.setdefault(key, ([], diagnosis))[0].append(mistake)
            else:
                rest.append(mistake)
        yield from parts.values()
        if rest:
            yield rest, self._bracket(rest)

    def add_location(self, mistake: Mistake) -> Mistake:
        """A mistake in a gradient's form belongs to the operation that uses its leaf."""
        if (
            mistake.kind not in ("missing", "transposed", "shape")
            or mistake.leaf not in self._indices
        ):
            return mistake
        if (diagnosis := self._bracket([mistake])) is None:
            return mistake
        message = f"{mistake.message} It is used by {diagnosis.operation} at {diagnosis.location}."
        return replace(
            mistake, message=message, operation=diagnosis.operation, location=diagnosis.location
        )

    def _bracket(self, group: Sequence[Mistake]) -> Diagnosis | None:
        try:
            return (locator := self._get_locator()) and locator.bracket(self._list_leaves(group))
        except TypeError, NotImplementedError:
            return None

    def _get_locator(self) -> Locator | None:
        if self._can_locate and self._locator is None:
            self._locator = Locator(*self._arguments)
        return self._locator

    def _list_leaves(self, group: Sequence[Mistake]) -> list[int]:
        return [self._indices[leaf] for mistake in group for leaf in mistake.leaves]


def _name_wrong(function: CheckedFunction, samples: GradientSamples, leaf: str) -> list[str]:
    """Return the wrong elements of a leaf if they are few, and else its own name."""
    part = function.layout.slices[leaf]
    differences = np.nan_to_num(np.abs(samples.manual[:, part] - samples.reference[:, part]))
    is_wrong = (differences > samples.tolerance[:, part]).any(axis=0)
    if is_wrong.sum() > min(4, len(is_wrong) / 2):
        return [leaf]
    return [function.get_name(part.start + int(index)) for index in np.flatnonzero(is_wrong)]


def _group_by_factor(mistakes: Sequence[Mistake]) -> list[list[Mistake]]:
    groups: list[list[Mistake]] = []
    for mistake in mistakes:
        for group in groups:
            first, second = group[0].factor, mistake.factor
            if first == second or (first and second and abs(first / second - 1) < FACTOR_TOLERANCE):
                group.append(mistake)
                break
        else:
            groups.append([mistake])
    return groups


def _build_mistake(
    function: CheckedFunction,
    samples: GradientSamples,
    group: Sequence[Mistake],
    diagnosis: Diagnosis | None,
) -> Mistake:
    leaves = tuple(
        sorted((leaf for m in group for leaf in m.leaves), key=list(function.layout.slices).index)
    )
    subject, (kind, factor) = (
        f"The gradient for {format_list(leaves, 6)}",
        (group[0].kind, group[0].factor),
    )
    operation, location = (diagnosis.operation, diagnosis.location) if diagnosis else (None, None)
    is_uniform = (
        all(mistake.factor is not None for mistake in group) and len(_group_by_factor(group)) == 1
    )
    if diagnosis and diagnosis.kind == "scale" and not is_uniform:
        factor, is_uniform = diagnosis.factor, True
    if is_uniform and factor is not None:
        cause = diagnosis.message if diagnosis and diagnosis.kind == "scale" else ""
        kind = "sign" if abs(factor + 1) < FACTOR_TOLERANCE else "factor"
        if kind == "sign":
            sentences = [f"{subject} has its sign flipped.", _SIGN_REMEDY]
        else:
            flipped = "Its sign is flipped as well." * (factor < 0)
            sentences = [
                f"{subject} is {format_number(factor, 5)} times the true one.",
                flipped,
                cause or _FACTOR_REMEDY,
            ]
        if location and location not in cause:
            sentences.append(
                f"{'See' if cause else 'The likeliest step is'} {operation} at {location}."
            )
    elif diagnosis and diagnosis.is_exact:
        kind, factor = diagnosis.kind, diagnosis.factor
        affected = [name for leaf in leaves for name in _name_wrong(function, samples, leaf)]
        sentences = [diagnosis.message, f"It affects {format_list(affected, 6)}."]
    else:
        reference = function.reference_name
        sentences = [
            f"{subject} differs from {reference}, and no one sign or factor explains all of it."
        ]
        sentences += [diagnosis.message if diagnosis else "", _WRONG_REMEDY]
    message = " ".join(filter(None, sentences))
    return Mistake(kind, message, leaves[0], operation, location, factor, leaves)
