"""Matches a node's arguments with its op's schema, so that a lowering sees only what it expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tensoryard.api.executor.v1.program_pb2 import Argument, Node
from tensoryard.executor.compiler.internals import Parameter
from tensoryard.executor.compiler.lowerings.context import Unsupported
from tensoryard.executor.compiler.lowerings.registry import IGNORED
from tensoryard.program.validate import malformed

Values = Mapping[str, Sequence[jax.Array]]

_NUMBER = (bool, int, float, complex)
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (jax.Array,),
    "number": _NUMBER,
    "int": (int,),
    "float": (int, float),
    "bool": (int,),
    "str": (str,),
}


def bind(node: Node, schema: Sequence[Parameter], values: Values) -> list[Any]:
    """One value for each parameter that is not `IGNORED`, in the schema's order."""
    positional = [parameter.name for parameter in schema if not parameter.keyword_only]
    given = dict(zip(positional, node.args, strict=False))
    by_keyword = {parameter.name for parameter in schema} - given.keys()
    if len(node.args) > len(positional) or not by_keyword.issuperset(node.kwargs):
        raise malformed(f"node {node.name!r} has arguments that {node.op} does not take")
    given.update(node.kwargs)

    bound = []
    for parameter in schema:
        if parameter.name in IGNORED:
            continue
        if parameter.name not in given:
            if parameter.required:
                raise malformed(f"node {node.name!r} lacks the argument {parameter.name!r}")
            bound.append(parameter.default)
            continue
        value = _decode(given[parameter.name], values)
        # As in torch, a number can stand for an operand of arithmetic.
        operand = parameter.name in ("self", "other") and isinstance(value, _NUMBER)
        if isinstance(value, jax.Array) and "Tensor" not in parameter.kind and value.size == 1:
            if "number" not in parameter.kind:
                raise Unsupported(f"{parameter.name} comes from .item()")
            value = value.reshape(())
        elif not (_fits(value, parameter.kind) or (operand and parameter.kind == "Tensor")):
            raise malformed(f"{parameter.name!r} of node {node.name!r} is not a {parameter.kind}")
        bound.append(value)
    return bound


def _decode(argument: Argument, values: Values) -> object:
    match argument.WhichOneof("value"):
        case None:
            return None
        case "tensor":
            return values[argument.tensor.name][argument.tensor.index]
        case "list":
            return [_decode(item, values) for item in argument.list.items]
        case "complex":
            return complex(argument.complex.real, argument.complex.imaginary)
        case field:
            return getattr(argument, field)


def _fits(value: object, kind: str) -> bool:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _fits(value, inner)
    if outer == "List":
        return isinstance(value, list) and all(_fits(item, inner) for item in value)
    return isinstance(value, _TYPES[kind])
