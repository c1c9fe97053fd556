"""The table of lowerings, and the two ways into it.

Ops are named without "aten." and ".default", several to a string.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tensoryard.executor.compiler import arguments, internals
from tensoryard.executor.compiler.lowerings.context import Step

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """`function` takes a `Step`, and then the values from `arguments.bind`."""

    schema: tuple[internals.Parameter, ...]
    function: Callable[..., Any]


LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[F], F]:
    """Registers a lowering of our own."""

    def register(function: F) -> F:
        for op in _full_names(names):
            _register(op, function)
        return function

    return register


def borrow(names: str, prepare: Callable[..., Any] | None = None) -> None:
    """Registers torchax's lowerings. `prepare(step, *args)` returns the arguments to give them."""
    for op in _full_names(names):
        _register(op, _borrowed(op, prepare))


def _borrowed(op: str, prepare: Callable[..., Any] | None) -> Callable[..., Any]:
    function = internals.torchax_function(op)
    schema = [p for p in internals.parameters(op) if p.name not in arguments.IGNORED]

    def lower(step: Step, *args: Any) -> Any:
        given = list(zip(schema, prepare(step, *args) if prepare else args, strict=False))
        # torchax leaves out the keyword parameters that it has no use for.
        keywords = {p.name: value for p, value in given if p.keyword_only and value != p.default}
        return function(*(value for p, value in given if not p.keyword_only), **keywords)

    return lower


def _register(op: str, function: Callable[..., Any]) -> None:
    assert op not in LOWERINGS, op
    LOWERINGS[op] = Lowering(internals.parameters(op), function)


def _full_names(names: str) -> list[str]:
    return [f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names.split()]
