"""Files that an operator may replace while the server runs."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from tensoryard.errors import FailedPrecondition, Reason

T = TypeVar("T")

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 0.05


class PartlyUsable(ValueError):
    """A parser's complaint about a file, with the `value` of the parts that are sound."""

    def __init__(self, message: str, value: Any) -> None:
        super().__init__(message)
        self.value = value


class Reloading(Generic[T]):
    """A value made from files, and made again when they change.

    A bad file stops the server from starting. Later, what is sound in it is used. If nothing is,
    the value becomes `unusable`, which a file that lets callers in must give; without that, the
    last good value stays.
    """

    def __init__(
        self, paths: Sequence[Path], parse: Callable[..., T], unusable: T | None = None
    ) -> None:
        self._paths, self._parse, self._unusable = paths, parse, unusable
        self._names = " and ".join(map(str, paths))
        self._lock = threading.Lock()
        self._contents = self._read()
        try:
            self._value = self._make()
        except ValueError as error:
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION, f"Cannot use {self._names}: {error}"
            ) from None
        self._checked = time.monotonic()

    def get(self) -> T:
        if time.monotonic() - self._checked > _POLL_SECONDS:
            with self._lock:  # The others wait, for the value may be from long ago.
                if time.monotonic() - self._checked > _POLL_SECONDS:
                    self._reload()
                    self._checked = time.monotonic()
        return self._value

    def _reload(self) -> None:
        if self._read() == self._contents:
            return
        time.sleep(_SETTLE_SECONDS)  # An editor empties a file for a moment as it saves.
        self._contents = self._read()
        try:
            self._value = self._make()
        except ValueError as error:
            if isinstance(error, PartlyUsable):
                self._value = error.value
            elif self._unusable is not None:
                self._value = self._unusable
            _log.error("reload failed", extra={"files": self._names, "error": str(error)})
        else:
            _log.info("reloaded", extra={"files": self._names})

    def _make(self) -> T:
        if isinstance(self._contents, str):
            raise ValueError(self._contents)
        try:
            return self._parse(*self._contents)
        except OSError as error:
            raise ValueError(error) from None

    def _read(self) -> list[bytes] | str:
        """The files' contents, or why they cannot be read."""
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError as error:
            return str(error)
