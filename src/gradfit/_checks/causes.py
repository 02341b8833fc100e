"""Explain a wrong factor by a constant among the operations that the gradient flows through."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradfit._checks.flows import Flows
from gradfit._checks.graph import Graph, Node
from gradfit._formatting import format_number
from gradfit._tracing.primitives import REARRANGEMENTS, get_exponent

RELATIVE_TOLERANCE = 2e-4


class Link(NamedTuple):
    """An operation whose part of the gradient, times `factor`, is what the manual one has."""

    node: Node
    position: int | None
    """Of the operand that the part flows to. None for all of them."""
    factor: float
    is_whole: bool
    """Whether it is all that flows through the operation."""
    is_confined: bool
    """Whether it reaches only leaves that are wrong."""


class _Slip(NamedTuple):
    link: Link
    factor: float
    message: str
    priority: int
    """Among slips of one factor, the lowest is the likeliest."""


def explain_factor(
    graph: Graph, flows: Flows, chain: Sequence[Link], is_linear: Callable[[Node], bool]
) -> tuple[Link, str]:
    """Return the likeliest operation, and a cause if one or two of the chain's constants fit."""
    confined = [link for link in chain if link.is_confined and link.node.location] or chain
    located = [link for link in confined if link.node.location] or confined
    # Of two slips that are equally likely, take the one nearer the loss, where a derivation starts.
    slips = [slip for link in chain[::-1] for slip in _list_slips(graph, flows, link)]
    slips.sort(key=lambda slip: (slip.link not in confined, slip.priority))
    groups = [[slip] for slip in slips] + [
        list(pair)
        for pair in combinations([slip for slip in slips if slip.priority < 4][:40], 2)
        if pair[0].link.node is not pair[1].link.node
    ]
    matches = [group for group in groups if _is_match(group)]
    for group in matches[:1]:
        group.sort(key=lambda slip: -slip.priority)
        link = next((slip.link for slip in group if slip.link in located), None)
        link, sentences = link or _choose_link(located, is_linear), [s.message for s in group]
        others = [g[0].link.node for g in matches if len(g) == 1 and g[0].link in located]
        for node in [n for n in others if n.location != link.node.location][:1] * any(sentences):
            sentences.append(f"A slip in {node.name} at {node.location} gives that factor too.")
        return link, " ".join(filter(None, sentences))
    return _choose_link(located, is_linear), ""


def _is_match(group: Sequence[_Slip]) -> bool:
    target = group[0].link.factor
    return abs(math.prod(slip.factor for slip in group) - target) <= RELATIVE_TOLERANCE * abs(
        target
    )


def _choose_link(chain: Sequence[Link], is_linear: Callable[[Node], bool]) -> Link:
    """Prefer the operation that makes the term what it is, to the sums that it then joins."""
    return min(
        chain,
        key=lambda link: (
            is_linear(link.node),
            not link.is_whole,
            link.node.name in REARRANGEMENTS,
        ),
    )


def _list_slips(graph: Graph, flows: Flows, link: Link) -> Iterator[_Slip]:
    node, equation = link.node, link.node.equation
    where, name = f" at {node.location}" * bool(node.location), equation.primitive.name
    if (exponent := get_exponent(equation)) == 2 or (
        name in ("mul", "dot_general") and node.operands[0] == node.operands[1]
    ):
        yield _Slip(link, 0.5, "The 2 from the square is missing: the derivative of r² is 2r.", 0)
    elif exponent:
        yield _Slip(link, 1 / exponent, f"The {exponent:g} from the power{where} is missing.", 0)
    if name in ("sqrt", "rsqrt"):
        yield _Slip(link, 2, f"The ½ from the square root{where} is missing.", 1)
    is_residual = name == "sub" and (link.position or graph.types[node.operands[1]].size > 1)
    if name == "neg" or is_residual:
        yield _Slip(link, -1, "", 3)
    elif name == "div" and link.position == 1 and graph.sources[node.operands[0]]:
        yield _Slip(link, -1, f"The derivative of a / b{where} by b is negative: −a / b².", 2)
    sizes = [graph.types[k].size for k in (node.operands[link.position or 0], node.outputs[0])]
    if node.name == "mean" and sizes[0] > sizes[1]:
        yield from _list_count_slips(graph, link, sizes[0] // sizes[1])
    elif name == "reduce_sum" and sizes[0] > sizes[1]:
        for count in {sizes[0] // sizes[1], *graph.types[node.operands[0]].shape[:1]} - {1}:
            message = f"It is a mean where the loss takes a sum: do not divide by {count}."
            yield _Slip(link, 1 / count, message, 2)
    elif (
        name in ("add", "sub", "mul", "broadcast_in_dim")
        and link.position is not None
        and sizes[1] > sizes[0]
    ):
        count = sizes[1] // sizes[0]
        message = (
            f"The value is used {count} times{where}, so its gradient is their sum, not their mean."
        )
        yield _Slip(link, 1 / count, message, 1)
    if name in ("mul", "div") and (constant := _get_constant(graph, flows, node)):
        if (
            name == "div"
            and constant > 2
            and constant.is_integer()
            and _follows_sum(graph, node, constant)
        ):
            yield from _list_count_slips(graph, link, int(constant))
        elif (factor := constant if name == "div" else 1 / constant) == 2:
            yield _Slip(link, 2, f"The ½{where} is left out. It cancels the 2 from a square.", 1)
        else:
            operation = "division" if name == "div" else "multiplication"
            subject = f"The {operation} by {format_number(constant, 4)}{where}"
            yield _Slip(link, factor**2, f"{subject} is inverted.", 3)
            yield _Slip(link, 1 / factor, f"{subject} is applied twice.", 3)
            yield _Slip(
                link,
                factor,
                f"The {operation} by {format_number(constant, 4)}{where} is left out.",
                1,
            )


def _list_count_slips(graph: Graph, link: Link, count: int) -> Iterator[_Slip]:
    for other in sorted(_list_summed_counts(graph, link.node) - {count}):
        yield _Slip(
            link, count / other, f"It divides by {other} where the loss divides by {count}.", 4
        )
    yield _Slip(link, count, f"It is a sum where the loss takes a mean: divide by {count}.", 1)
    yield _Slip(link, 1 / count, f"It divides by {count} twice, where the loss does once.", 3)
    yield _Slip(
        link, count / (count - 1), f"It divides by n − 1 where the loss divides by n = {count}.", 3
    )


def _list_summed_counts(graph: Graph, node: Node) -> set[int]:
    """Return the dimensions and the size of each array that is summed up to this operation."""
    sums = [n for n in graph.nodes if n.name in ("sum", "mean") and n.outputs[0] <= node.outputs[0]]
    types = [graph.types[n.operands[0]] for n in sums if graph.sources[n.operands[0]]]
    return {count for t in types for count in (*t.shape, t.size) if count > 1}


def _follows_sum(graph: Graph, node: Node, count: float) -> bool:
    """Return whether the divisor is the number or the row count of the terms that were summed."""
    for other in graph.nodes:
        if (
            other.equation.primitive.name in ("reduce_sum", "dot_general")
            and other.outputs[0] <= node.operands[0]
        ):
            terms, total = graph.types[other.operands[0]], graph.types[other.outputs[0]]
            if graph.sources[other.outputs[0]] and count in (
                terms.size / total.size,
                *terms.shape[:1],
            ):
                return True
    return False


def _get_constant(graph: Graph, flows: Flows, node: Node) -> float | None:
    """Return the one value of an operand that does not depend on the parameters."""
    for position, operand in enumerate(node.operands):
        if not graph.sources[operand] and (position or node.name != "div"):
            values = np.unique(flows.values[operand])
            return float(values[0]) if len(values) == 1 and values[0] != 1 else None
    return None
