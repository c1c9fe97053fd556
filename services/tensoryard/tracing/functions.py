"""A plain function as a module, so that it is exported and watched as a model is."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensoryard.tracing.refusals import bad_request


class Function(torch.nn.Module):
    """Wraps a function for export. It holds what the function names, so that a change shows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        for name, value in captured(function):
            name = f"{name}_" if hasattr(self, name) else name
            if isinstance(value, torch.nn.Module):
                self.add_module(name, value)
            elif isinstance(value, torch.Tensor):
                setattr(self, name, value.detach())  # the same memory and version counter

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return _as_forward(self.function)(*args, **kwargs)


def _as_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch records the source lines only of functions that are named forward."""
    if not inspect.isfunction(function):
        return function
    code = function.__code__.replace(co_name="forward")
    renamed = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    renamed.__kwdefaults__ = function.__kwdefaults__
    return renamed


def as_module(model: torch.nn.Module | Callable[..., Any]) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model):
        raise bad_request(
            f"load() takes a torch.nn.Module or a function, not a {type(model).__name__}."
        )
    return Function(model)


def entry_point(model: torch.nn.Module) -> Callable[..., Any]:
    """What the user's arguments go to."""
    return model.function if isinstance(model, Function) else model.forward


def name_of(model: torch.nn.Module) -> str:
    named = model.function if isinstance(model, Function) else model
    return str(getattr(named, "__name__", type(named).__name__))


def captured(function: object) -> Iterator[tuple[str, object]]:
    if isinstance(function, torch.nn.Module):
        yield "owner", function
    elif isinstance(function, functools.partial):
        yield from captured(function.func)
        yield from ((f"argument_{i}", value) for i, value in enumerate(function.args))
        yield from function.keywords.items()
    elif inspect.ismethod(function):
        yield "owner", function.__self__
    elif inspect.isfunction(function):
        function = inspect.unwrap(function)
        code, scope = getattr(function, "__code__", None), getattr(function, "__globals__", {})
        if code is None:
            return
        yield from ((name, scope[name]) for name in _named(code, "LOAD_GLOBAL") if name in scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                yield name, cell.cell_contents


def settings(function: object) -> Iterator[tuple[str, object]]:
    """The values that a function names, such as `scale`, `args.scale` and `config["scale"]`."""
    inner = function.func if isinstance(function, functools.partial) else function
    code = getattr(inspect.unwrap(inner), "__code__", None)  # type: ignore[arg-type]
    for name, value in captured(function):
        if isinstance(value, torch.nn.Module | torch.Tensor):
            continue
        if isinstance(value, dict):
            keys = [key for key in _named(code, "LOAD_CONST") if key in value]
            yield from ((f"{name}[{key!r}]", value[key]) for key in keys)
            if keys:
                continue
        yield name, value
        held = getattr(value, "__dict__", {})
        yield from ((f"{name}.{k}", held[k]) for k in _named(code, "LOAD_ATTR") if k in held)


@functools.lru_cache(maxsize=1024)
def _named(code: types.CodeType | None, instruction: str) -> tuple[str, ...]:
    """What such instructions name in the code, and in its lambdas and comprehensions."""
    if code is None:
        return ()
    names = [each.argval for each in dis.get_instructions(code) if each.opname == instruction]
    for inner in code.co_consts:
        names += _named(inner, instruction) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
