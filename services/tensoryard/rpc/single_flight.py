"""Lets identical requests share one piece of work, for as long as any of them still waits."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from prometheus_client import Counter

from tensoryard.errors import Cancelled, Reason
from tensoryard.rpc.call import Call

T = TypeVar("T")
Check = Callable[[], None]  # raises once nobody wants the result

_SHARED = Counter("tensoryard_profiles_shared_requests", "Calls that joined another's conversion.")


@dataclass
class _Flight(Generic[T]):
    outcome: Future[T] = field(default_factory=Future)
    waiters: int = 1

    def check(self) -> None:
        if not self.waiters:
            raise Cancelled(Reason.CALL_CANCELLED, "Every caller has left.")

    def fly(self, work: Callable[[Check], T]) -> None:
        try:
            self.outcome.set_result(work(self.check))
        except Exception as failure:
            self.outcome.set_exception(failure)


class Flights(Generic[T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: dict[Hashable, _Flight[T]] = {}

    def share(self, key: Hashable, work: Callable[[Check], T], call: Call) -> T:
        """The work has a thread of its own, so that the first caller may leave before the rest."""
        with self._lock:
            if (flight := self._flights.get(key)) and not flight.outcome.done():
                flight.waiters += 1
                _SHARED.inc()
            else:
                flight = self._flights[key] = _Flight[T]()
                threading.Thread(target=flight.fly, args=[work], name="job", daemon=True).start()
        try:
            call.wait(lambda seconds: bool(wait([flight.outcome], seconds).done))
            return flight.outcome.result()
        finally:
            with self._lock:
                flight.waiters -= 1
                if not flight.waiters and self._flights.get(key) is flight:
                    del self._flights[key]
