"""Gives products and attention their operands as they were before export or a model repeated them.

Hugging Face models repeat their heads of keys and values whenever there is a mask, and under export
there always is one. In decoding that would copy the whole cache several times for each token. And
export repeats a linear layer's weight for each row of an input that is not contiguous, so that its
gradient would be made, and rounded, as many times.
"""

from collections.abc import Container, Iterable, Mapping

from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.program import validate

_Earlier = Mapping[str, pb.Node]

_VIEW, _EXPAND, _CAST = "aten.view.default", "aten.expand.default", "aten._to_copy.default"
_SAME = ("aten.clone.default", "aten.alias.default")


def without_repeats(nodes: Iterable[pb.Node], watched: Container[str]) -> list[pb.Node]:
    """The nodes, reading past the repeats, which XLA then drops as unused.

    No node in `watched` is passed over, as its gradient is wanted.
    """
    earlier: dict[str, pb.Node] = {}
    found = []
    for node in nodes:
        if node.op == "aten.scaled_dot_product_attention.default":
            found += _reading(node, _single_heads(node, earlier), earlier)
        elif node.op == "aten.bmm.default":
            found += _reading(node, _single_matrix(node, earlier), earlier)
        else:
            found.append(node)
        if len(node.results) == 1 and node.name not in watched:
            earlier[node.name] = node
    return found


# By an argument's position: the node to read in its place, and the shape to view that in.
_Sources = dict[int, tuple[pb.Node, list[int]]]


def _single_heads(attention: pb.Node, earlier: _Earlier) -> _Sources:
    found: _Sources = {}
    for position, argument in enumerate(attention.args[1:3], 1):
        match _repeat_behind(argument, earlier):
            case source, [*batch, heads, 1, keys, width], [*_, group, _, _] as expanded, viewed:
                merged = [*batch, heads * group, keys, width]
                if expanded == [*batch, heads, group, keys, width] and viewed == merged:
                    found[position] = source, [*batch, heads, keys, width]
    return found if len(found) == 2 else {}


def _single_matrix(product: pb.Node, earlier: _Earlier) -> _Sources:
    for position, argument in enumerate(product.args[:2]):
        match _repeat_behind(argument, earlier):
            case source, [_, _] as matrix, expanded, viewed:
                if matrix == expanded[-2:] == viewed[1:]:
                    return {position: (source, matrix)}
    return {}


def _repeat_behind(
    argument: pb.Argument, earlier: _Earlier
) -> tuple[pb.Node, list[int], list[int], list[int]] | None:
    """The node that was expanded and then viewed to give the argument, and the three shapes."""

    def operand(node: pb.Node) -> pb.Node | None:
        return earlier.get(node.args[0].tensor.name) if node.args else None

    def past_copies(node: pb.Node | None) -> pb.Node | None:
        while node and node.op in _SAME:
            node = operand(node)
        return node

    view = earlier.get(argument.tensor.name)
    view = past_copies(operand(view) if view and view.op == _CAST else view)
    expand = past_copies(operand(view)) if view and view.op == _VIEW else None
    source = operand(expand) if expand and expand.op == _EXPAND else None
    if not (view and expand and source):
        return None
    single, expanded, viewed = (list(node.results[0].shape) for node in (source, expand, view))
    return source, single, expanded, viewed


def _reading(node: pb.Node, sources: _Sources, earlier: _Earlier) -> list[pb.Node]:
    """A view of each source, and then a copy of the node that takes those."""
    rewritten, views = pb.Node(), []
    rewritten.CopyFrom(node)
    for position, (source, shape) in sources.items():
        # Over the limit on a name's length, so that no client's can be the same.
        name = f"{node.name} {position}".ljust(validate.MAX_TEXT_LENGTH + 1)
        view = pb.Node(name=name, op=_VIEW, module=node.module or node.name, source=node.source)
        view.args.add().tensor.name = source.name
        view.args.add().list.SetInParent()
        # The interpreter converts each result to its declared type, which covers a cast between.
        view.results.add(
            dtype=earlier[node.args[position].tensor.name].results[0].dtype, shape=shape
        )
        rewritten.args[position].tensor.name = name
        views.append(view)
    return [*views, rewritten]
