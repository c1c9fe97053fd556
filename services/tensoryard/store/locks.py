"""Locks by name, for which a call waits only as long as its caller does."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager


class Locks:
    """The agent's locks on workloads and devices, and the converter's on traces.

    A set of keys is taken whole or not at all, so two sets cannot deadlock.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: set[str] = set()

    @contextmanager
    def holding(
        self, keys: Collection[str], check: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        with self._changed:
            while not self._held.isdisjoint(keys):
                self._changed.wait(0.05)
                check()  # also when the turn has come: the caller may have just given up
            self._held.update(keys)
        try:
            yield
        finally:
            with self._changed:
                self._held.difference_update(keys)
                self._changed.notify_all()
