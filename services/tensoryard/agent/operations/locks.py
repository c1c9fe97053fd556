"""Turns on workloads and devices."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tensoryard.agent.workloads.member import Check


class Locks:
    """Takes a set of keys at once or not at all, so two sets cannot deadlock."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: set[str] = set()

    @contextmanager
    def holding(self, keys: Collection[str], check: Check) -> Iterator[None]:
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
