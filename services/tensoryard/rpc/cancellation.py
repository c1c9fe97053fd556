"""Lets one thread stop the calls that another is making."""

import threading
from typing import Any

from tensoryard.errors import Cancelled, Reason


class Cancellation:
    """Lets a client stop a series of calls: `cancel` ends the current one and refuses the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._current: Any = None

    def cancel(self) -> None:
        with self._lock:
            self._cancelled, current = True, self._current
        if current is not None:
            current.cancel()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled(Reason.CALL_CANCELLED, "The call was cancelled.")

    def watch(self, rpc: Any) -> None:
        """Takes a gRPC future or stream that has just started."""
        with self._lock:
            cancelled, self._current = self._cancelled, rpc
        if cancelled:
            rpc.cancel()
