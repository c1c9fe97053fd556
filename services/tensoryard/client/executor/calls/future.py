"""The result of `remote.submit()`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tensoryard.client.executor.sender import Timings
from tensoryard.rpc.cancellation import Cancellation


class RemoteFuture(Future[Any]):
    """What `remote.submit()` returns: a `Future` whose `cancel()` also stops a running call.

    To allow that, it stays pending until the result is here, and `running()` stays false.

    Attributes:
        timings: The call's `Timings`, complete once it is done.
    """

    def __init__(self, timings: Timings, cancellation: Cancellation) -> None:
        super().__init__()
        self.timings, self._cancellation = timings, cancellation
        self._concluded = threading.Lock()

    def cancel(self) -> bool:
        """Stops the call. Returns False if it has finished already."""
        if not super().cancel():
            return False
        self._cancellation.cancel()
        self._conclude()
        return True

    def fulfil(self, work: Callable[[], Any]) -> None:
        """Does the call, on the thread that was chosen for it."""
        if self.cancelled():
            return
        try:
            result = work()
        except Exception as error:
            if self._conclude():
                self.set_exception(error)
        else:
            if self._conclude():
                self.set_result(result)

    def __repr__(self) -> str:
        if self.cancelled() or not self.done():
            return f"<RemoteFuture: {'cancelled' if self.cancelled() else 'pending'}>"
        error = self.exception()
        return f"<RemoteFuture: {f'raised {type(error).__name__}' if error else 'done'}>"

    def _conclude(self) -> bool:
        """True once, unless cancelled. `wait` learns of a cancellation only through this."""
        return self._concluded.acquire(blocking=False) and self.set_running_or_notify_cancel()
