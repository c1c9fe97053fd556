"""Host 0's side of the links: it commands the other hosts, and notices when the slice is lost."""

import itertools
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NoReturn, TypeVar

import jax

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import FailedPrecondition, Reason, Unavailable
from tensoryard.executor.devices.hosts import link

T = TypeVar("T")
Payload = Callable[[int], Sequence[bytes | memoryview]]
Replies = dict[int, Future[Any]]  # by host

_FOREVER_SECONDS = 365 * 86400.0

_log = logging.getLogger(__name__)


class Followers:
    """The other hosts, as a `SliceLayout` uses them.

    A command that fails raises JAX's own error, and costs nothing else. Once a host is lost or
    hangs, all are lost: JAX cannot go on with fewer, and cannot cancel a collective.

    Attributes:
        before_a_host_leaves: Saves what a host that has been told to stop has a part of.
    """

    def __init__(self, links: Mapping[int, link.Link], patience: float, run_seconds: float) -> None:
        self.before_a_host_leaves: Callable[[], None] = lambda: None
        self._links, self._patience, self._run_seconds = links, patience, run_seconds
        self._lost = Future[str]()
        self._ready: Replies = {host: Future() for host in links}
        self._hosts: dict[int, int] = {}  # by JAX's process index, once all are ready
        self._numbers = itertools.count(1)
        self._replies: dict[tuple[int, int], Future[memoryview]] = {}
        self._ids: dict[int, int] = {}  # by Python's id
        self._forgotten = deque[int]()
        self._lock = threading.Lock()
        self._runner = ThreadPoolExecutor(1, thread_name_prefix="slice")
        for host in links:
            threading.Thread(target=self._listen, args=[host], daemon=True).start()

    def wait_ready(self, devices: Sequence[Any]) -> None:
        """Learns which of JAX's processes each host is. Raises unless they make up `devices`."""
        found = {0: link.readiness(devices)} | self.collect(self._ready, self._patience)
        hosts = {ready.process: host for host, ready in found.items()}
        kinds = {ready.devices for ready in found.values()}
        processes = {device.process_index for device in devices}
        if len(kinds) > 1 or len(hosts) < len(found) or hosts.keys() != processes:
            seen = "; ".join(f"host {host} sees {ready.devices}" for host, ready in found.items())
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION,
                f"The hosts' devices are not one slice: {seen}. Start one executor on every host "
                "of one slice, with the same --platform.",
            )
        self._hosts = hosts

    def host_of(self, device: Any) -> int:
        return self._hosts[device.process_index]

    def process_of(self, host: int) -> int:
        return int(self._ready[host].result().process)

    def healthy(self) -> bool:
        return not self._lost.done()

    def check(self) -> None:
        if self._lost.done():
            self._refuse()

    def close(self) -> None:
        self._end("the executor stopped", logging.INFO)

    def give_up(self, cause: str) -> NoReturn:
        self._end(cause)
        self._refuse()

    def new_id(self) -> int:
        return next(self._numbers)

    def remember(self, value: T, number: int) -> T:
        """The other hosts keep their counterparts of `value` for as long as it lives here."""
        self._ids[id(value)] = number
        key = id(value)
        weakref.finalize(value, lambda: self.forget([self._ids.pop(key)]))
        return value

    def forget(self, numbers: Iterable[int]) -> None:
        """The other hosts drop these before the next command."""
        self._forgotten.extend(numbers)

    def id_of(self, value: object) -> int:
        """0 for what the other hosts do not have."""
        return self._ids.get(id(value), 0)

    def command(self, frame: SliceFrame, payload: Payload = lambda _: ()) -> Replies:
        """Sends a frame to every host, and returns their replies to come."""
        self.check()
        frame.number = self.new_id()
        with self._lock:
            frame.forget.extend(self._forgotten.popleft() for _ in range(len(self._forgotten)))
        replies: Replies = {}
        for host, peer in self._links.items():
            try:
                data = payload(host)
            except MemoryError:
                self.forget(frame.forget)  # The rest of the hosts have not heard of these.
                raise
            replies[host] = self._replies[host, frame.number] = Future()
            try:
                peer.send(frame, data)
            except OSError as error:
                self.give_up(f"host {host} is lost ({error})")
        return replies

    def ask(self, frame: SliceFrame, payload: Payload = lambda _: ()) -> dict[int, memoryview]:
        """Has every host obey a frame that makes no host wait for another."""
        return self.collect(self.command(frame, payload), self._run_seconds)

    def run(self, order: SliceFrame.Run, own_part: Callable[[], T]) -> T:
        """A collective with a host that is lost or hung never returns, so another thread makes it.

        Hosts end a run together, so one that is far behind the first is waiting in vain.
        """
        replies = self.command(SliceFrame(run=order))
        replies[0] = self._runner.submit(own_part)
        result: T = self.collect(replies, self._run_seconds, self._patience)[0]
        return result

    def collect(
        self, replies: Replies, seconds: float = _FOREVER_SECONDS, lag: float = _FOREVER_SECONDS
    ) -> dict[int, Any]:
        """Waits for all replies: `seconds` at most, and `lag` at most after the first."""
        began = time.monotonic()
        deadline, pending = began + seconds, set(replies.values())
        while pending:
            either: set[Future[Any]] = {*pending, self._lost}
            done = wait(either, deadline - time.monotonic(), FIRST_COMPLETED).done
            self.check()
            if not done:
                self.give_up(_describe_hang(replies, time.monotonic() - began))
            deadline, pending = min(deadline, time.monotonic() + lag), pending - done
        if causes := _failures(replies):
            raise jax.errors.JaxRuntimeError("; ".join(causes))
        return {host: reply.result() for host, reply in replies.items()}

    def _listen(self, host: int) -> None:
        try:
            while True:
                self._take(host, *self._links[host].receive())
        except Exception as error:
            self._end(f"host {host} is lost ({error})")

    def _take(self, host: int, frame: SliceFrame, payload: memoryview | None) -> None:
        if frame.ready.failure:
            self._end(f"host {host} cannot start ({frame.ready.failure})")
        elif frame.HasField("ready"):
            self._ready[host].set_result(frame.ready)
        elif frame.leaving:  # Saving needs this thread, for the host's shards.
            threading.Thread(target=self._let_go, args=[host], daemon=True).start()
        else:
            reply = self._replies.pop((host, frame.number))
            if frame.done:
                reply.set_exception(RuntimeError(frame.done))
            elif payload is None:
                reply.set_exception(MemoryError("host 0 has no room for its reply"))
            else:
                reply.set_result(payload)

    def _let_go(self, host: int) -> None:
        try:
            self.before_a_host_leaves()
        finally:
            self._end(f"host {host} was told to stop", logging.WARNING)

    def _end(self, cause: str, level: int = logging.ERROR) -> None:
        if not self._hosts:  # The main thread may be waiting inside JAX.
            link.exit_host(cause)
        with self._lock:
            if self._lost.done():
                return
            self._lost.set_result(cause)
        _log.log(level, "slice ended", extra={"cause": cause})
        for peer in self._links.values():
            peer.close()

    def _refuse(self) -> NoReturn:
        raise Unavailable(
            Reason.HOST_LOST,
            f"The slice has stopped: {self._lost.result()}. Restart the executor on all its hosts, "
            "and restore trainers from their snapshots.",
        ) from None


def _failures(replies: Replies) -> list[str]:
    errors = ((host, reply.exception()) for host, reply in replies.items() if reply.done())
    return [f"{link.cause_of(error)} on host {host}" for host, error in errors if error]


def _describe_hang(replies: Replies, seconds: float) -> str:
    late = ", ".join(str(host) for host in sorted(replies) if not replies[host].done())
    cause = "".join(f", after {failure}" for failure in _failures(replies)[:1])
    return f"work has hung for {seconds:.0f} s on host {late}{cause}"
