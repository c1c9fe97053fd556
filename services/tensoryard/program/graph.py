"""What the client and the executor both read from a program's nodes."""

from tensoryard.api.executor.v1.program_pb2 import Node

# The op that asks for a scalar's gradients. The client writes it, and the interpreter runs it.
GRAD = "tensoryard.grad.default"


def operands(node: Node) -> list[str]:
    """The names of the inputs, weights and nodes that a node reads."""
    arguments = (*node.args, *node.kwargs.values())
    items = (item for argument in arguments for item in (argument, *argument.list.items))
    return [item.tensor.name for item in items if item.HasField("tensor")]
