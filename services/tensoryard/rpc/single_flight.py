"""Lets identical requests share one piece of work, and lets each of them stop waiting for it."""

import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from tensoryard.errors import Cancelled, Reason
from tensoryard.rpc.call import Call, CancelCheck

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """Runs work once for all who ask at a time: the executor's compiles, the converter's jobs.

    Work has a thread of its own, so that the first caller may leave before the rest. When all have
    left, work that has not started is dropped, and work that has goes on until it calls the
    `CancelCheck` that it was given. Until then a new caller may still join it.

    Args:
        name: The prefix of the threads' names.
        threads: How many pieces of work may run at a time.
        on_join: Called for each caller that joins another's work.
    """

    def __init__(
        self, name: str, threads: int = sys.maxsize, on_join: Callable[[], None] = lambda: None
    ) -> None:
        self._pool, self._on_join = ThreadPoolExecutor(threads, name), on_join
        self._lock = threading.Lock()
        self._joinable: dict[Hashable, tuple[Future[T], list[Call]]] = {}

    def run(self, work: Callable[[CancelCheck], T], call: Call, key: Hashable = None) -> T:
        """Waits for `work` as long as the caller does. Calls with one `key` share the result."""
        key = object() if key is None else key
        call.check()
        with self._lock:
            if key in self._joinable:
                self._on_join()
            else:
                self._start(work, key)
            future, waiting = self._joinable[key]
            waiting.append(call)
        try:
            call.wait(lambda seconds: bool(wait([future], seconds).done))
            return future.result()
        finally:
            with self._lock:
                waiting.remove(call)
                if not waiting and future.cancel():
                    del self._joinable[key]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, work: Callable[[CancelCheck], T], key: Hashable) -> None:
        waiting: list[Call] = []

        def forget() -> None:
            if key in self._joinable and self._joinable[key][1] is waiting:
                del self._joinable[key]

        def check() -> None:
            with self._lock:
                if not waiting:
                    forget()  # A caller who comes while this unwinds must not get the error.
                    raise Cancelled(Reason.CALL_CANCELLED, "Every caller has left.")

        def run() -> T:
            try:
                return work(check)
            finally:
                with self._lock:
                    forget()

        self._joinable[key] = self._pool.submit(run), waiting
