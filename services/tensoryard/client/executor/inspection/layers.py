"""The matrix products and convolutions of a program, with the sizes that hardware cares about."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.program.graph import operands

# For each op, the position of its first factor. The second follows it.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "convolution"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm"), 1),
}


@dataclass(frozen=True)
class Product:
    """A matrix product or a convolution in a program. `tips` judges its sizes.

    Attributes:
        inputs: The features or channels that it sums over, within one group.
        outputs: Those that it makes, within one group.
        weighted: Whether a factor is a weight, so that the model sets both sizes.
        first: Whether no other product comes before it, so that the data sets `inputs`.
        last: Whether none comes after it, so that the task sets `outputs`.
    """

    layer: str
    dtype: int
    flops: int
    inputs: int
    outputs: int
    groups: int
    convolution: bool
    weighted: bool
    first: bool
    last: bool


def layer_of(node: pb.Node) -> str:
    """The submodule, or else the line of source."""
    return node.module or node.source or node.name


def products(graph: pb.Program | pb.Graph, weights: Sequence[pb.Weight]) -> Iterator[Product]:
    specs = {item.name: [item.spec] for item in graph.inputs}
    specs |= {weight.name: [weight.spec] for weight in weights}
    specs |= {node.name: list(node.results) for node in graph.nodes}
    varying = {item.name for item in graph.inputs}
    after_product, before_product = set[str](), set[str]()
    for node in graph.nodes:
        if not varying.isdisjoint(operands(node)):
            varying.add(node.name)
        if _kind(node) in _FACTORS or not after_product.isdisjoint(operands(node)):
            after_product.add(node.name)
    for node in reversed(graph.nodes):
        if _kind(node) in _FACTORS or node.name in before_product:
            before_product.update(operands(node))

    for node in graph.nodes:
        for inner in node.graphs:
            yield from products(inner, ())
        if (position := _FACTORS.get(_kind(node))) is None:
            continue
        x, y = (argument.tensor for argument in node.args[position : position + 2])
        left, right = (list(specs[factor.name][factor.index].shape) for factor in (x, y))
        inputs, outputs, groups, flops = _sizes(node, left, right, weight_first=y.name in varying)
        yield Product(
            layer=layer_of(node),
            dtype=node.results[0].dtype,
            flops=flops,
            inputs=inputs,
            outputs=outputs,
            groups=groups,
            convolution=_kind(node) == "convolution",
            weighted=not varying.issuperset((x.name, y.name)),
            first=after_product.isdisjoint((x.name, y.name)),
            last=node.name not in before_product,
        )


def _kind(node: pb.Node) -> str:
    return node.op.split(".")[1]


def _sizes(
    node: pb.Node, x: list[int], y: list[int], weight_first: bool
) -> tuple[int, int, int, int]:
    """The inputs, outputs, groups and FLOPs of a product of factors with these shapes."""
    made = math.prod(node.results[0].shape)
    if _kind(node) == "convolution":
        transposed, groups = node.args[6].boolean, node.args[8].integer
        sizes = (y[0] // groups, y[1]) if transposed else (y[1], y[0] // groups)
        return *sizes, groups, 2 * (math.prod(x) if transposed else made) * math.prod(y[1:])
    if _kind(node) == "linear":
        outputs = math.prod(y[:-1])
    else:
        outputs = math.prod(x[-2:-1] if weight_first else y[1:][-1:])
    return x[-1], outputs, 1, 2 * made * x[-1]
