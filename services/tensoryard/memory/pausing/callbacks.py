"""The program's own code that runs before a pause and after a resume."""

import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass

from tensoryard.errors import Aborted, Reason


@dataclass(eq=False)
class _Entry:
    """One callback, and the GPU that was current when it was given."""

    callback: Callable[[], object]
    tags: frozenset[str]
    gpu: int | None


class Callbacks:
    """Those given to `on_pause`, or to `on_resume`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: list[_Entry] = []

    def add(self, callback: Callable[[], object], tags: Collection[str]) -> Callable[[], None]:
        if not callable(callback):
            raise TypeError(f"{self._name} takes a function first, and then tags.")
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        gpu = cuda.current_device() if cuda and cuda.is_initialized() else None
        entry = _Entry(callback, frozenset(tags), gpu)
        self._entries = [*self._entries, entry]

        def remove() -> None:
            self._entries = [other for other in self._entries if other is not entry]

        return remove

    def names(self, tag: str) -> bool:
        """Whether a callback was given for this very tag."""
        return any(tag in entry.tags for entry in self._entries)

    def run(self, tags: Collection[str]) -> None:
        for entry in self._entries:
            if entry.tags and entry.tags.isdisjoint(tags):
                continue
            try:
                # The agent's commands run on new threads, which start on GPU 0.
                gpu = entry.gpu
                with nullcontext() if gpu is None else sys.modules["torch"].cuda.device(gpu):
                    entry.callback()
            except (Exception, SystemExit) as error:
                name = getattr(entry.callback, "__qualname__", repr(entry.callback))
                raise Aborted(
                    Reason.CALLBACK_FAILED,
                    f"The {self._name} callback {name} raised {error!r}, so nothing changed.",
                ) from error
