"""Cuts a forward pass into the stages that the backward pass recomputes, and those between."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tensoryard.api.executor.v1.program_pb2 import Node
from tensoryard.program.graph import operands


@dataclass(frozen=True)
class Stage:
    """A run of nodes, which the interpreter differentiates as one.

    Attributes:
        tied: Values from before it, whose gradients must all be ready before any is used. Left
            alone, XLA runs ahead with the activations' gradients and puts off the weights', for
            which it keeps what many stages have recomputed.
    """

    nodes: list[Node]
    recomputed: bool
    tied: list[str]


def stages(nodes: Sequence[Node], modules: Container[str], weights: Container[str]) -> list[Stage]:
    """`modules` are those to recompute."""
    runs = itertools.groupby(nodes, lambda node: _outermost(node, modules))
    groups = [(list(members), module is not None) for module, members in runs]
    found, behind = [], list[str]()
    for position, (members, recomputed) in reversed(list(enumerate(groups))):
        read = {name for node in members for name in operands(node)}
        read -= {node.name for node in members}
        own = sorted(name for name in read if name in weights)
        # A recomputed stage's weights may fall one stage behind, which hides a mesh's traffic.
        tied = read.difference(own if recomputed else ()).union(behind)
        found.append(Stage(members, recomputed, sorted(tied) if position else []))
        behind = own if recomputed else []
    return found[::-1]


def _outermost(node: Node, modules: Container[str]) -> str | None:
    """The outermost of `modules` that made the node."""
    paths = itertools.accumulate(node.module.split("."), lambda path, name: f"{path}.{name}")
    return next((path for path in paths if path in modules), None)
