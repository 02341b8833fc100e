"""Find the operation at which a manual gradient goes wrong.

The gradient is linear in the part of it that flows through each operation. If the manual one's
error is a multiple of such a part, at every point and in every direction, then the mistake is
there. Operations along one chain have the same part, so a constant in one must tell them apart.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
lazy from scipy.special import expit

from gradfit._checks import causes
from gradfit._checks.flows import Flows, FlowTracer
from gradfit._checks.functions import CheckedFunction
from gradfit._checks.graph import Graph, Node
from gradfit._checks.sampling import GradientSamples
from gradfit._formatting import format_number
from gradfit._tracing.primitives import ELEMENTWISE, REARRANGEMENTS

DIRECTION_COUNT = 6
MAX_TRACED_VALUES = 10**6
MIN_SPARE_EQUATIONS = 4
"""A fit of some coefficients counts only with this many more independent equations."""
LINEAR_NAMES = {
    *REARRANGEMENTS,
    "add",
    "sub",
    "neg",
    "mul",
    "div",
    "sum",
    "mean",
    "matmul",
    "convert_element_type",
    "add_any",
}


class Diagnosis(NamedTuple):
    kind: str
    """That of a `Mistake`, or "scale" if all of these leaves' gradient has one factor."""
    message: str
    operation: str | None
    location: str | None
    factor: float | None = None
    is_exact: bool = True
    """False if the operation is only the likeliest in a range."""


class _Errors(NamedTuple):
    """The manual gradient's error along each direction, at each point."""

    values: np.ndarray
    tolerance: np.ndarray
    rank: int
    """How many of them are independent."""

    def fit(self, *parts: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray | None:
        """Return the multiples of `parts` that add up to the errors plus `offset`, if any do."""
        matrix, target = (
            np.array(parts).T / self.tolerance[:, None],
            (self.values + offset) / self.tolerance,
        )
        if not np.isfinite(matrix).all() or self.rank < len(parts) + MIN_SPARE_EQUATIONS:
            return None
        norms = np.linalg.norm(matrix, axis=0) + 1e-300
        factors = np.linalg.lstsq(matrix / norms, target)[0] / norms
        return factors if self.is_small(matrix @ factors - target) else None

    def equals(self, change: np.ndarray) -> bool:
        return self.is_small((self.values - change) / self.tolerance)

    def is_small(self, residuals: np.ndarray) -> bool:
        """Within the tolerance, and far smaller than what it explains."""
        limit = min(1, np.abs(self.values / self.tolerance).max() / 30)
        return bool(np.abs(residuals).max() <= limit)


class Locator:
    def __init__(self, function: CheckedFunction, samples: GradientSamples) -> None:
        self._function, self._samples = function, samples
        self.graph = Graph(function.call_on_leaves, function.split(function.start), lambda _: True)
        self._tracer = FlowTracer(self.graph)
        self._is_too_large = sum(t.size for t in self.graph.types) > MAX_TRACED_VALUES
        self._uses: dict[int, list[tuple[int, int]]] = {}
        for node, position in self._tracer.edges:
            self._uses.setdefault(self.graph.nodes[node].operands[position], []).append(
                (node, position)
            )

    def locate(self, leaves: Sequence[int]) -> Diagnosis | None:
        """Return the one mistake that accounts for the errors in all of these leaves."""
        if self._is_too_large:
            return None
        selected, layout = frozenset(leaves), self._function.layout
        is_selected = np.repeat(np.isin(np.arange(len(layout.sizes)), leaves), layout.sizes)
        is_wrong = is_selected & (self._samples.errors > 1).any(axis=0)
        finders = [self._find_scaled_part, self._find_wrong_derivative, self._find_wrong_product]
        finders += [self._find_transposed, self._find_extra_term]
        if (traced := self._trace(is_selected)) is None:
            return None
        diagnoses = (d for find in finders for d in find(selected, *traced))
        if (diagnosis := next(diagnoses, None)) or 2 * is_wrong.sum() > is_selected.sum():
            return diagnosis
        # A term may cover only some elements of a leaf, as a penalty that skips w[0] does.
        few = self._trace(is_wrong) or traced
        diagnoses = (d for find in (finders[0], finders[-1]) for d in find(selected, *few))
        return None if (d := next(diagnoses, None)) is None or d.kind != "term" else d

    def bracket(self, leaves: Sequence[int]) -> Diagnosis | None:
        """Return the operations that only these leaves' gradients have in common."""
        graph, selected, base = self.graph, frozenset(leaves), self._function.base
        if base is not self._function:
            graph = Graph(base.call_on_leaves, base.split(base.start), lambda _: True)
        nodes = [
            node
            for node in graph.nodes
            if node.location
            and any(
                graph.is_differentiable(k) and graph.sources[k] == selected for k in node.operands
            )
        ]
        if not nodes:
            return None
        # A penalty's slips are found exactly, so prefer the operations that lead to other leaves.
        joins = [n for n in nodes if n.name == "matmul" and graph.sources[n.outputs[0]] != selected]
        curved = [n for n in nodes if not _is_linear(graph, n) and not _is_penalty(graph, n)]
        likeliest = (curved[-1:] or joins or nodes)[0]
        if likeliest.name == "log":  # a derivation goes from the probabilities straight to p − y
            makers = [
                n
                for n in curved
                if n.name in ("div", "sigmoid", "softmax") and n.outputs[0] < likeliest.outputs[0]
            ]
            likeliest = makers[-1] if makers and len(selected) == graph.leaf_count else likeliest
        elif len(selected) == 1 < graph.leaf_count and base is self._function:
            likeliest = self._find_proportional_use(leaves[0], likeliest)
        places = sorted({str(node.location) for node in nodes}, key=lambda text: (len(text), text))
        where = f"at {places[0]}" if len(places) == 1 else f"from {places[0]} to {places[-1]}"
        if len(selected) == graph.leaf_count and len(places) > 1:
            message = f"Every leaf is wrong, so first check the steps that they share, {where}."
        else:
            message = (
                f"The other leaves are right, so first check the derivatives {where}."
                if len(selected) < graph.leaf_count
                else ""
            )
        return Diagnosis("wrong", message, likeliest.name, likeliest.location, is_exact=False)

    def _find_proportional_use(self, leaf: int, default: Node) -> Node:
        """Return the leaf's penalty, if the error is nearer its size than that of the rest."""
        graph, layout = self.graph, self._function.layout
        penalties = [
            n
            for n in graph.nodes
            if _is_penalty(graph, n) and graph.sources[n.outputs[0]] == {leaf}
        ]
        is_selected = np.repeat(np.arange(len(layout.sizes)) == leaf, layout.sizes)
        if not penalties or self._is_too_large or (traced := self._trace(is_selected)) is None:
            return default
        (flows, errors), output = traced, penalties[0].outputs[0]
        penalty = flows.project(self._get_cotangent(flows, output), output)
        rest = flows.project(self._get_cotangent(flows, leaf), leaf) - penalty
        sizes = np.log(
            np.linalg.norm(
                np.reshape([errors.values, penalty, rest], (3, -1, DIRECTION_COUNT)), axis=2
            )
        )
        spreads = np.std(sizes[0] - sizes[1:], axis=1) + np.abs(
            np.mean(sizes[0] - sizes[1:], axis=1)
        )
        return penalties[0] if spreads[0] < spreads[1] else default

    def _trace(self, is_selected: np.ndarray) -> tuple[Flows, _Errors] | None:
        function, samples = self._function, self._samples
        differences = np.where(is_selected, samples.manual - samples.reference, 0)
        # The given point may lie on a kink, and far ones may saturate or overflow.
        rows = [k for k in range(1, len(differences)) if np.isfinite(differences[k]).all()]
        if not rows:
            return None
        noise = np.random.RandomState(0).standard_normal(
            (len(rows), DIRECTION_COUNT, len(is_selected))
        )
        tolerance = samples.tolerance[rows] + 1e-6 * np.abs(differences[rows])
        tolerance += 1e-3 * tolerance.max(axis=1, keepdims=True, initial=1e-300, where=is_selected)
        directions = is_selected * noise * tolerance.min(axis=1)[:, None, None] / tolerance[:, None]
        points = [function.split(samples.points[k].vector) for k in rows]
        flows = self._tracer.trace(points, list(map(function.split, directions)))
        errors = _Errors(
            np.einsum("kdp,kp->kd", directions, differences[rows]).ravel(),
            np.einsum("kdp,kp->kd", np.abs(directions), tolerance).ravel(),
            len(rows) * min(DIRECTION_COUNT, int(is_selected.sum())),
        )
        return flows, errors

    def _get_cotangent(self, flows: Flows, index: int) -> np.ndarray:
        zeros = np.zeros_like(flows.values[index]) + (index == self.graph.output)
        return sum((flows.cotangents[edge] for edge in self._uses.get(index, ())), start=zeros)

    def _find_scaled_part(
        self, selected: frozenset[int], flows: Flows, errors: _Errors
    ) -> Iterator[Diagnosis]:
        graph, chain = self.graph, list[causes.Link]()
        for node_index, node in enumerate(graph.nodes):
            parts: list[tuple[int | None, int, np.ndarray]] = [
                (position, operand, flows.project(flows.cotangents[node_index, position], operand))
                for position, operand in enumerate(node.operands)
                if (node_index, position) in flows.cotangents and graph.sources[operand] & selected
            ]
            if len(parts) > 1:
                parts.append((None, node.outputs[0], np.sum([part for *_, part in parts], axis=0)))
            for position, operand, part in parts:
                if part.any() and (ratio := errors.fit(part)) is not None:
                    is_whole = position is None or len(parts) == 1
                    is_confined = graph.sources[operand] <= selected
                    chain.append(
                        causes.Link(node, position, 1 + float(ratio[0]), is_whole, is_confined)
                    )
        if not chain:
            return
        total = np.sum([flows.project(self._get_cotangent(flows, k), k) for k in selected], axis=0)
        whole = errors.fit(total)
        if whole is not None:  # any part that is proportional to the whole fits too
            factor = 1 + float(whole[0])
            chain = [
                link for link in chain if abs(link.factor - factor) <= 1e-3 * abs(factor - 1)
            ] or chain
        link, cause = causes.explain_factor(graph, flows, chain, partial(_is_linear, graph))
        name, location, factor = link.node.name, link.node.location, link.factor
        if whole is not None:
            yield Diagnosis("scale", cause, name, location, factor)
            return
        subject = f"the term at {location}" if location else f"the term with {name}"
        if abs(factor) < 1e-3:
            message = f"The gradient of {subject} is missing: nothing flows through its {name}."
        elif abs(factor + 1) < 1e-3:
            message = f"The gradient of {subject} has its sign flipped."
        else:
            message = (
                f"The gradient of {subject} is {format_number(factor, 4)} times the true one. "
                f"{cause}"
            )
        yield Diagnosis(
            "term", message.strip(), name, location, 0.0 if abs(factor) < 1e-3 else factor
        )

    def _find_wrong_derivative(
        self, selected: frozenset[int], flows: Flows, errors: _Errors
    ) -> Iterator[Diagnosis]:
        """Replace an elementwise function's derivative with 1, and then with other functions."""
        segments = []
        for node in self.graph.nodes:
            if not (
                self.graph.sources[node.outputs[0]] & selected and node.outputs[0] in flows.tangents
            ):
                continue
            cotangent = self._get_cotangent(flows, output := node.outputs[0])
            for source, name in self._list_inputs(node):
                segments.append((node, name, source, cotangent, flows.project(cotangent, output)))
        segments.sort(key=lambda segment: not self.graph.sources[segment[2]] <= selected)
        for node, name, source, cotangent, part in segments:
            if errors.equals(flows.project(cotangent, source) - part):
                message = (
                    f"The derivative of {_describe(name, node)} is left out of the chain rule."
                )
                yield Diagnosis("chain_rule", message, name, node.location)
        for size in (1, 2, 3):
            for node, name, source, cotangent, part in segments:
                candidates = _list_derivatives(flows, source, node.outputs[0])
                projected = [
                    flows.project(cotangent * candidate, source) for candidate in candidates
                ]
                if any(
                    errors.fit(*subset, offset=part) is not None
                    for subset in combinations(projected, size)
                ):
                    message = (
                        f"The derivative of {_describe(name, node)} is wrong, and the rest of the "
                        "chain is right. Check its formula, and the value that it is evaluated at."
                    )
                    yield Diagnosis("wrong", message, name, node.location)

    def _find_wrong_product(
        self, selected: frozenset[int], flows: Flows, errors: _Errors
    ) -> Iterator[Diagnosis]:
        """Replace the derivative of a · b or a / b by one operand with other powers of the two."""
        for (node_index, position), true in flows.cotangents.items():
            node = self.graph.nodes[node_index]
            operand, output = node.operands[position], node.outputs[0]
            if node.name not in ("mul", "div") or not self.graph.sources[operand] & selected:
                continue
            cotangent, part = self._get_cotangent(flows, output), flows.project(true, operand)
            a, b = (_align(flows.values[k], cotangent) for k in node.operands)
            own = _align(flows.values[operand], cotangent)
            axes = tuple(k for k, size in enumerate(own.shape) if size < cotangent.shape[k])
            for powers in sorted(
                product(range(3), range(-3, 3)), key=lambda p: abs(p[0]) + abs(p[1])
            ):
                wrong = flows.project(
                    np.sum(cotangent * a ** powers[0] * b ** powers[1], axis=axes), operand
                )
                for sign in (1, -1):
                    if errors.equals(sign * wrong - part):
                        is_omitted = powers == (0, 0) and sign == 1
                        subject = _describe(
                            {"mul": "the product", "div": "the quotient"}[node.name], node
                        )
                        outcome = "left out of the chain rule" if is_omitted else "wrong"
                        kind = "chain_rule" if is_omitted else "wrong"
                        yield Diagnosis(
                            kind,
                            f"The derivative of {subject} is {outcome}.",
                            node.name,
                            node.location,
                        )

    def _find_transposed(
        self, selected: frozenset[int], flows: Flows, errors: _Errors
    ) -> Iterator[Diagnosis]:
        for (node_index, position), true in flows.cotangents.items():
            node = self.graph.nodes[node_index]
            is_square = true.ndim == 3 and true.shape[1] == true.shape[2] and node.name == "matmul"
            if is_square and errors.equals(
                flows.project(true.swapaxes(1, 2) - true, node.operands[position])
            ):
                message = f"The gradient through {_describe('matmul', node)} is transposed."
                yield Diagnosis("transposed", message, "matmul", node.location)
        for node_index, node in enumerate(self.graph.nodes):
            if node.name != "matmul" or node.outputs[0] not in flows.tangents:
                continue
            cotangent = self._get_cotangent(flows, node.outputs[0])
            for position, operand in enumerate(node.operands[:2]):
                other = flows.values[node.operands[1 - position]]
                if (
                    (node_index, position) not in flows.cotangents
                    or other.ndim != 3
                    or other.shape[1] != other.shape[2]
                ):
                    continue
                true = flows.cotangents[node_index, position]
                if (
                    true.shape == cotangent.shape
                    and cotangent.shape[-1 if position == 0 else 1] == other.shape[1]
                ):
                    wrong = np.einsum(
                        "k...a,kab->k...b" if position == 0 else "ka...,kba->kb...",
                        cotangent,
                        other,
                    )
                    if errors.equals(flows.project(wrong - true, operand)):
                        message = (
                            f"The gradient through {_describe('matmul', node)} lacks a transpose "
                            "of the other matrix."
                        )
                        yield Diagnosis("transposed", message, "matmul", node.location)

    def _find_extra_term(
        self, selected: frozenset[int], flows: Flows, errors: _Errors
    ) -> Iterator[Diagnosis]:
        part = np.sum([flows.project(flows.values[k], k) for k in selected], axis=0)
        if (ratio := errors.fit(part)) is None:
            return
        message = (
            f"The gradient has an extra term, {format_number(ratio[0], 4)} times the parameter, as "
            "if that were penalised"
        )
        for (node_index, position), cotangent in flows.cotangents.items():
            node = self.graph.nodes[node_index]
            operand = node.operands[position]
            expected = ratio[0] * flows.values[operand]
            if (
                node.location
                and _is_penalty(self.graph, node)
                and any(np.allclose(c * cotangent, expected, 1e-3, 0) for c in (1, 2))
            ):
                text = f"{message}. The penalty at {node.location} leaves it out."
                yield Diagnosis("term", text, node.name, node.location)
        is_wrong, parts = (
            (self._samples.errors > 1).any(axis=0),
            list(self._function.layout.slices.values()),
        )
        if all(is_wrong[parts[leaf]].all() for leaf in selected):
            yield Diagnosis("term", f"{message}.", None, None)

    def _list_inputs(self, node: Node) -> Iterator[tuple[int, str]]:
        """Yield each value that the node's line maps to its output by a nonlinear function."""
        graph, pending, names = self.graph, {node.outputs[0]}, list[str]()
        shape = graph.types[node.outputs[0]].shape
        while (
            producer := graph.producers.get(max(pending))
        ) and producer.location == node.location:
            primitive = producer.equation.primitive.name
            operands = [k for k in producer.operands if graph.is_differentiable(k)]
            is_elementwise = primitive in ELEMENTWISE or primitive in ("jit", "custom_jvp_call")
            if not (
                is_elementwise and operands and all(graph.types[k].shape == shape for k in operands)
            ):
                return
            pending = pending - {max(pending)} | set(operands)
            names += [producer.name] * (not _is_linear(graph, producer))
            if len(pending) == 1 and names:
                yield max(pending), names[-1]


def _is_linear(graph: Graph, node: Node) -> bool:
    dependent = [k for k in node.operands if graph.is_differentiable(k)]
    if node.name == "div":
        return node.operands[1] not in dependent
    is_square = node.name in ("mul", "matmul") and len(dependent) == 2 and len(set(dependent)) == 1
    return node.name in (*LINEAR_NAMES, "reduce_max", "stop_gradient") and not is_square


def _is_penalty(graph: Graph, node: Node) -> bool:
    """Return whether it is a nonlinear function of a leaf itself, or of a slice of one."""
    transparent = (*REARRANGEMENTS, "convert_element_type")
    operand = next((k for k in node.operands if graph.sources[k]), 0)
    while (producer := graph.producers.get(operand)) and producer.name in transparent:
        operand = producer.operands[0]
    is_power = node.name in ("pow", "square", "abs", "mul", "matmul") and not _is_linear(
        graph, node
    )
    return is_power and operand < graph.leaf_count


def _align(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Give a scalar operand at each point the axes of the result."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def _list_derivatives(flows: Flows, source: int, output: int) -> list[np.ndarray]:
    """Return the functions of an input x and an output h that wrong derivatives are made of."""
    x, h, changes = flows.values[source], flows.values[output], flows.tangents[source]
    true = np.nan_to_num(
        np.sum(flows.tangents[output] * changes, axis=1) / np.sum(changes**2, axis=1)
    )
    return [
        *(np.ones_like(x), x, x**2, h, h**2, np.sign(x), np.tanh(h) ** 2, expit(h) * expit(-h)),
        *(true, true**2, true * h, true * x, true / h),
    ]


def _describe(name: str, node: Node) -> str:
    return f"{name} at {node.location}" if node.location else name
