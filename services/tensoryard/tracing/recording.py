"""Values from inside a model, as further results of its program."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensoryard.tracing import internals, patterns
from tensoryard.tracing.refusals import bad_request

Choice = str | type[torch.nn.Module]

VALUES = ("inputs", "outputs", "gradients")


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == torch.float64 or x.is_complex() else x.float()


_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mean": lambda x: _wide(x).mean(),
    "absmax": lambda x: _wide(x).abs().amax() if x.numel() else _wide(x).sum(),
    "nan_count": lambda x: _wide(x).isnan().sum(),
}


@dataclass(frozen=True)
class Record:
    """What `options(record=...)` brings back from a model. Each field takes one item or several.

    Attributes:
        modules: Shell-style patterns of submodules' names, or their types.
        values: "inputs", "outputs", or the "gradients" of the outputs.
        reduce: "mean", "absmax" or "nan_count", computed on the device. By default, whole tensors.
    """

    modules: Choice | Sequence[Choice]
    values: str | Sequence[str] = "outputs"
    reduce: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("modules", "values", "reduce"):
            if isinstance(given := getattr(self, name), list | set):
                object.__setattr__(self, name, tuple(given))
        for given, known in ((self.values, VALUES), (self.reduce or (), _REDUCTIONS)):
            if unknown := [name for name in _several(given) if name not in known]:
                raise bad_request(f"Cannot record {unknown[0]!r}. Use {', '.join(known)}.")

    @classmethod
    def of(cls, given: "Record | Choice | Sequence[Choice] | None") -> "Record | None":
        return given if given is None or isinstance(given, Record) else cls(given)

    def wants(self, value: str) -> bool:
        return value in _several(self.values)


@dataclass(frozen=True)
class Records:
    """The values that a `Record` asked for, by submodule. A second call of one is "NAME#2".

    An entry is a tensor, or a tuple if there were several. With several reductions, a dict of them
    stands for each tensor.
    """

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    gradients: dict[str, Any]


class Recorded(NamedTuple):
    """What a call with `record=` returns: its usual `result`, and the `records`."""

    result: Any
    records: Records


def choose(model: torch.nn.Module, choices: Choice | Sequence[Choice]) -> list[str]:
    """The names of the submodules that any of the patterns and types matches."""
    modules, chosen = dict(model.named_modules()), set[str]()
    for choice in _several(choices):
        if not isinstance(choice, type):
            chosen.update(patterns.matching(choice, modules, "submodule"))
        elif found := [name for name, module in modules.items() if isinstance(module, choice)]:
            chosen.update(found)
        else:
            raise bad_request(f"The model has no {choice.__name__}. Choose another type.")
    return [name for name in modules if name in chosen]


class Recorder:
    """Collects what a `Record` asks for, while a `Task` is traced.

    Attributes:
        found: For each of `VALUES` and each call of a submodule, copies of its tensors. Under
            "gradients" are the outputs to find them for.
    """

    def __init__(self, record: Record | None) -> None:
        self._record, self._calls = record, Counter[tuple[str, str]]()
        self.found: dict[str, dict[str, list[torch.Tensor]]] = {value: {} for value in VALUES}

    @contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in choose(model, self._record.modules) if self._record else ():

                def before(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
                    self._keep("inputs", name, (args, kwargs))

                def after(_: Any, args: Any, output: Any, name: str = name) -> None:
                    self._keep("outputs", name, output)
                    self._keep("gradients", name, output)

                module = model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            yield

    def results(self) -> dict[str, dict[str, Any]]:
        """The fields of `Records`."""
        return {
            value: {name: _one(tuple(map(self._reduced, kept))) for name, kept in found.items()}
            for value, found in self.found.items()
        }

    def _keep(self, value: str, name: str, nested: object) -> None:
        if not (self._record and self._record.wants(value)):
            return
        self._calls[value, name] += 1
        found = [x for x in internals.flatten(nested)[0] if isinstance(x, torch.Tensor)]
        # Copies, as a later op may change a tensor in place.
        if kept := [x.clone() for x in found if value != "gradients" or x.requires_grad]:
            count = self._calls[value, name]
            self.found[value][name if count == 1 else f"{name}#{count}"] = kept

    def _reduced(self, tensor: torch.Tensor) -> Any:
        reduce = self._record.reduce if self._record else None
        if isinstance(reduce, str):
            return _REDUCTIONS[reduce](tensor)
        return {name: _REDUCTIONS[name](tensor) for name in reduce} if reduce else tensor


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _one(items: tuple[Any, ...]) -> Any:
    return items[0] if len(items) == 1 else items
