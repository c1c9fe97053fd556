"""What `forward` does to Python state. It would happen only once, while tracing."""

import logging
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from tensoryard.tracing import internals
from tensoryard.tracing.functions import Function, captured
from tensoryard.tracing.guards import fingerprint
from tensoryard.tracing.guards.fingerprint import CONTAINERS, Fingerprint
from tensoryard.tracing.refusals import export_failed
from tensoryard.tracing.signature import is_plain

_DEPTH = 4  # of containers and objects inside an attribute
_WIDTH = 4096  # A function may name a whole dataset.


@contextmanager
def refusing(roots: Mapping[str, torch.nn.Module], *arguments: object) -> Iterator[None]:
    """Raises on exit if the state has changed, and leaves no traced tensor in `roots`."""
    before = _PythonState(roots, arguments)
    try:
        yield
        changed = fingerprint.changes(before.values, _PythonState(roots, arguments).values)
    finally:
        before.restore()
    if changed:
        raise export_failed(
            f"forward() changes {changed[0]}, and Python code runs only once, while tracing. "
            "Keep such state in a buffer, or return it. If it is a cache, fill it by calling "
            "the model locally before loading it."
        )


class _PythonState:
    """The Python state that `refusing` compares. It reads no tensor, so it works during a trace.

    Libraries keep their own books under private names. There only tensors count, and the numbers
    that a module holds itself.
    """

    def __init__(self, roots: Mapping[str, torch.nn.Module], arguments: object) -> None:
        self.values: Fingerprint = {}
        self._holders: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._objects: set[int] = set()  # Every layer may hold the same configuration.
        seen: set[torch.nn.Module] = set()
        for prefix, root in roots.items():
            for path, module in root.named_modules(seen, prefix):
                self._record_module(path, module)
        leaves, structure = internals.flatten(arguments)
        numpy_random = sys.modules.get("numpy.random")
        self.values |= {
            "a list or dict that it was given": (str(structure), *map(id, leaves)),
            "the state of Python's random module": random.getstate(),
            "torch's seed (give the call one instead)": torch.initial_seed(),
            "the state of numpy.random": numpy_random and repr(numpy_random.get_state()),
        }

    def restore(self) -> None:
        """Only what has gained a tensor: another thread may be changing the rest."""
        for holder, saved in self._holders:
            old = {id(item) for _, item in _items(saved)}
            new = [item for _, item in _items(holder) if id(item) not in old]
            if any(isinstance(leaf, torch.Tensor) for leaf in internals.flatten(new)[0]):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(saved)

    def _record_module(self, path: str, module: torch.nn.Module) -> None:
        for table in internals.tables(module):
            self._hold(table)
        for name, value in (*internals.own_tensors(module), *internals.own_attributes(module)):
            is_public = not name.startswith("_") or type(value) in (int, float)
            self._record(f"{path}.{name}", value, is_public, _DEPTH)
        for name, value in captured(module.function) if isinstance(module, Function) else ():
            self._record(name, value, True, _DEPTH)

    def _record(self, path: str, value: Any, is_public: bool, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.values[path] = id(value)
        elif is_plain(value) or fingerprint.is_numpy(value):
            if is_public:
                self.values[path] = fingerprint.stamp(value)
        elif depth and isinstance(value, CONTAINERS):
            if is_public:
                self.values[path] = len(value)
            for key, item in self._hold(value)[:_WIDTH]:
                name = key if is_plain(key) else id(key)
                self._record(f"{path}[{name!r}]", item, is_public, depth - 1)
        elif depth and _is_record(value) and id(value) not in self._objects:
            self._objects.add(id(value))
            for name, item in self._hold(vars(value)):
                self._record(f"{path}.{name}", item, is_public and name[:1] != "_", depth - 1)

    def _hold(self, holder: Any) -> list[tuple[Any, object]]:
        saved = dict(holder) if isinstance(holder, dict) else list(holder)
        if not isinstance(holder, tuple):
            self._holders.append((holder, saved))
        return _items(saved)


def _items(holder: Any) -> list[tuple[Any, object]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(list(holder)))


def _is_record(value: object) -> bool:
    is_machinery = callable(value) or isinstance(value, ModuleType | logging.Logger)
    return hasattr(value, "__dict__") and not is_machinery
