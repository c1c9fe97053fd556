"""Finds the dimensions of a call's tensors that the user's `dynamic_shapes` declares."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.export import Dim

from tensoryard.errors import InvalidArgument
from tensoryard.tracing.refusals import bad_request
from tensoryard.tracing.signature import Signature, Slot

# By the position of a tensor and a dimension: the lowest and highest size, where declared.
Declared = dict[tuple[int, int], tuple[int | None, int | None]]


def declared(function: Callable[..., Any], call: Signature, shapes: object) -> Declared:
    """`shapes` has the forms that `torch.export.export` takes: by name, or by position."""
    slots: list[Any] = [Slot(index) for index in range(len(call.layouts))]
    args, kwargs = call.template.fill(slots)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = dict(zip(names, args, strict=False)) | kwargs
    if isinstance(shapes, Mapping):
        if unknown := set(shapes) - set(named) - {p.name for p in parameters}:
            raise _refusal(f"names {sorted(map(str, unknown))}, which the model does not take")
        pairs = [(named.get(name), entry) for name, entry in shapes.items()]
    elif isinstance(shapes, list | tuple):
        values = [*args, *(kwargs.get(name) for name in names[len(args) :])]
        pairs = list(zip(values, shapes, strict=False))
    else:
        raise _refusal(f"is a {type(shapes).__name__}")

    found: Declared = {}
    for value, entry in pairs:
        for slot, dimension, dim in _walk(value, entry):
            shape = call.layouts[slot.index][0]
            if not isinstance(dimension, int) or not -len(shape) <= dimension < len(shape):
                raise _refusal(f"names dimension {dimension} of a tensor of shape {list(shape)}")
            low, high = (getattr(dim, name, None) for name in ("min", "max"))
            bounds = (
                low if isinstance(low, int) else None,
                high if isinstance(high, int) else None,
            )
            found[slot.index, dimension % len(shape)] = bounds
    return found


def violation(dimensions: Declared, call: Signature) -> str | None:
    """How the call's shapes leave the declared ranges, if they do."""
    for (position, dimension), (low, high) in dimensions.items():
        shape = call.layouts[position][0]
        if shape[dimension] < (low or 0) or (high is not None and shape[dimension] > high):
            return (
                f"Dimension {dimension} of a tensor of shape {list(shape)} is outside its declared "
                f"range, {low or 0} to {high or 'any size'}. Widen dynamic_shapes."
            )
    return None


def _walk(value: object, entry: object) -> Iterator[tuple[Slot, object, object]]:
    if entry is None or value is None:
        return
    if not isinstance(entry, Mapping | list | tuple):
        raise _refusal(f"has {entry!r} where a dict, a list or None belongs")
    for key, item in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
        if not isinstance(value, Slot):
            try:
                part = value[key]  # type: ignore[index]
            except (LookupError, TypeError):
                raise _refusal(f"has an entry {key!r} that the arguments lack") from None
            yield from _walk(part, item)
        elif isinstance(item, Dim | type(Dim.AUTO)):
            if item != Dim.STATIC:
                yield value, key, item
        elif item is not None and type(item) is not int:
            raise _refusal(f"has {item!r} where a torch.export.Dim belongs")


def _refusal(cause: str) -> InvalidArgument:
    return bad_request(
        f"dynamic_shapes {cause}. Write it as for torch.export: {{'x': {{0: Dim('batch')}}}}."
    )
