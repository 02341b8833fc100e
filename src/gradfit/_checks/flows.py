"""Split a directional derivative into the parts that flow along each edge of a graph.

An edge is one use of a value by an operation. Its part is its cotangent, from reverse mode, times
the value's tangent, from forward mode. So one pass of each gives the parts of all edges.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit._checks.graph import Graph

type Edge = tuple[int, int]
"""The index of a node, and of one of its operands."""


class Flows(NamedTuple):
    """By the index of a value or by edge. The first axis is the point's."""

    values: dict[int, np.ndarray]
    tangents: dict[int, np.ndarray]
    """With a second axis for the directions."""
    cotangents: dict[Edge, np.ndarray]

    def project(self, cotangent: np.ndarray, index: int) -> np.ndarray:
        """Return a part for each point and direction."""
        tangent = self.tangents[index]
        flat = tangent.reshape(*tangent.shape[:2], -1)
        return np.einsum("kde,ke->kd", flat, cotangent.reshape(len(flat), -1)).ravel()


def list_edges(graph: Graph) -> list[Edge]:
    return [
        (node_index, position)
        for node_index, node in enumerate(graph.nodes)
        for position, operand in enumerate(node.operands)
        if graph.is_differentiable(operand) and any(map(graph.is_differentiable, node.outputs))
    ]


class FlowTracer:
    """Compiles the two passes once."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.edges = graph, list_edges(graph)
        self._indices = [k for k in range(len(graph.types)) if graph.is_differentiable(k)]
        self._run = jax.jit(self._compute)

    def trace(self, points: list[list[np.ndarray]], directions: list[list[np.ndarray]]) -> Flows:
        """Each point has its leaves, and each leaf's directions on a leading axis."""
        results = [self._run(*pair) for pair in zip(points, directions, strict=True)]
        return Flows(*jax.tree.map(lambda *arrays: np.array(arrays, float), *results))

    def _compute(self, leaves: list[jax.Array], directions: list[jax.Array]) -> tuple[object, ...]:
        graph = self._graph

        def evaluate(
            offsets: dict[Edge, jax.Array], leaves: list[jax.Array]
        ) -> dict[int, jax.Array]:
            def add_offsets(node: int, operands: list[jax.Array]) -> list[jax.Array]:
                return [
                    a + offsets[node, k] if (node, k) in offsets else a
                    for k, a in enumerate(operands)
                ]

            return graph.evaluate(leaves, add_offsets)

        def select_floats(leaves: list[jax.Array]) -> dict[int, jax.Array]:
            values = evaluate({}, leaves)
            return {index: values[index] for index in self._indices}

        types = {(node, k): graph.types[graph.nodes[node].operands[k]] for node, k in self.edges}
        zeros = {edge: jnp.zeros(t.shape, t.dtype) for edge, t in types.items()}
        cotangents = jax.grad(lambda offsets: evaluate(offsets, leaves)[graph.output])(zeros)
        tangents = jax.vmap(lambda direction: jax.jvp(select_floats, (leaves,), (direction,))[1])(
            directions
        )
        values = evaluate({}, leaves)
        needed = {k for node, _ in self.edges for k in graph.nodes[node].operands}
        numbers = {
            k: jnp.asarray(values[k])
            for k in needed | set(self._indices)
            if jnp.issubdtype(graph.types[k].dtype, jnp.number)
        }
        return numbers, tangents, cotangents
