"""Leases, and the barriers that hold new ones back while a pause waits for the old.

A lease is granted unless its tags are paused or behind a barrier. A lease inside one that the
barrier is waiting for is let through, or neither could ever finish.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident

from tensoryard.errors import Cancelled, DeadlineExceeded, FailedPrecondition, Reason

Tags = frozenset[str] | None  # None is every tag, those made later included.

# A rank that holds no lease for this long is parked, though it has not asked for the next step.
_SETTLED_SECONDS = 0.5

_innermost: ContextVar["Lease | None"] = ContextVar("tensoryard_lease", default=None)


class Lease:
    """What `memory.lease` returns: it keeps tags resident in a `with` or `async with` block."""

    __slots__ = ("_gate", "is_async", "outer", "step", "tags", "thread", "timeout")

    is_step = True  # whether taking it, outside any other, starts a step
    waits_for_resume = True
    is_standing = False  # whether it is given up only at safe points

    def __init__(self, gate: "Gate", tags: Tags, timeout: float | None, step: int | None) -> None:
        self._gate, self.tags, self.timeout, self.step = gate, tags, timeout, step

    def __enter__(self) -> None:
        self._prepare(is_async=False)
        self._gate.acquire(self)
        _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self._gate.release(self)
        _innermost.set(self.outer)

    async def __aenter__(self) -> None:
        import asyncio

        self._prepare(is_async=True)
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        try:
            with self._gate.watched(lambda: loop.call_soon_threadsafe(changed.set)):
                async with asyncio.timeout(self.timeout):
                    while not self._gate.try_acquire(self):
                        await changed.wait()
                        changed.clear()
        except TimeoutError:
            raise self._gate.lease_timeout(self) from None
        _innermost.set(self)

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _prepare(self, is_async: bool) -> None:
        if self in self._gate.held:
            raise FailedPrecondition(
                Reason.WOULD_DEADLOCK, "This lease is in use. Call memory.lease() for each block."
            )
        self.is_async, self.thread, self.outer = is_async, get_ident(), _innermost.get()


class AllocationLease(Lease):
    """The lease that `adopt` and `region` hold while they add memory to a tag."""

    __slots__ = ()
    is_step = waits_for_resume = False


class StandingLease(Lease):
    """The lease that `tensoryard run` holds for the life of each thread of the program."""

    __slots__ = ()
    is_step, is_standing = False, True


@dataclass(eq=False)
class Barrier:
    """Holds back new leases on `tags` from the start of a `Pause` to its end."""

    tags: Tags
    # For a rank of a group: leases up to this step still pass.
    last_step: int | None = None
    turned_away: bool = False


class Gate:
    """Grants this process's leases, and lets a `Pause` wait until those on its tags have ended."""

    def __init__(self) -> None:
        self.held: set[Lease] = set()
        self.step = 0
        self._numbered = False  # whether the program numbers its own steps
        self._idle_since = time.monotonic()
        self.reset()

    def reset(self) -> None:
        """Forgets every pause. A forked child starts this way, as the other threads are gone."""
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._watchers: list[Callable[[], object]] = []
        self._barriers: list[Barrier] = []
        self._paused: frozenset[str] = frozenset()
        self._exempt_thread: int | None = None
        self.held = {lease for lease in self.held if lease.thread == get_ident()}

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.held else time.monotonic() - self._idle_since

    def acquire(self, lease: Lease) -> None:
        with self._lock:
            if self.try_acquire(lease):
                return
            if not self._changed.wait_for(lambda: self.try_acquire(lease), lease.timeout):
                raise self.lease_timeout(lease)

    def try_acquire(self, lease: Lease) -> bool:
        with self._lock:
            around = self._around(lease.outer, lease.is_async) if self.held else []
            step = lease.step
            if step is None:
                step = self.step + (lease.is_step and not (around or self._numbered))
            if (self._barriers or self._paused) and not self._admits(lease, around, step):
                return False
            self._numbered |= lease.step is not None
            self.step = step
            self.held.add(lease)
            return True

    def release(self, lease: Lease) -> None:
        with self._lock:
            self.held.discard(lease)
            self._idle_since = time.monotonic()
            if self._barriers:
                self._changed.notify_all()

    def safe_point(self, step: int | None, is_step: bool = True) -> None:
        """Gives up this thread's leases if a pause wants them, and takes them again."""
        with self._lock:
            mine = [lease for lease in self._around(None, False) if not lease.is_async]
            if self._exempt_thread == get_ident() or any(not x.waits_for_resume for x in mine):
                return  # A callback or an open region cannot be parked.
            tags = _union(lease.tags for lease in mine) if mine else None
            again = (Lease if is_step else StandingLease)(self, tags, None, step)
            again.is_async, again.thread, again.outer = False, get_ident(), None
            self.held.difference_update(mine)
            try:
                if self._barriers:
                    self._idle_since = time.monotonic()
                    self._changed.notify_all()
                self.acquire(again)
            finally:
                self.held.discard(again)
                self.held.update(mine)

    def raise_barrier(self, tags: Tags, at_step: bool = False) -> Barrier:
        """With `at_step`, every tag is held back, from the step after the current one."""
        with self._lock:
            if any(_overlap(x.tags, tags) for x in self._around(_innermost.get(), False)):
                raise FailedPrecondition(
                    Reason.WOULD_DEADLOCK,
                    "Cannot pause inside a lease or region on the same tags: the pause would wait "
                    "for that block to end. Pause after it, or lease only other tags.",
                )
            barrier = Barrier(None, self.step) if at_step else Barrier(tags)
            self._barriers.append(barrier)
            return barrier

    def drain(
        self, barrier: Barrier, step: int | None, timeout: float, cancelled: threading.Event
    ) -> None:
        """Waits until no lease is held behind `barrier`, after running on to `step` if given."""

        def reached_step() -> bool:
            settled = barrier.turned_away or self.idle_seconds >= _SETTLED_SECONDS
            return settled and not self.held and self.step >= (step or 0)

        def wait_for(done: Callable[[], bool]) -> None:
            while not done():
                if cancelled.is_set():
                    raise Cancelled(Reason.CALL_CANCELLED, "The pause was called off.")
                if (left := deadline - time.monotonic()) <= 0:
                    raise self._drain_timeout(barrier, timeout)
                self._changed.wait(min(left, 0.05))

        deadline = time.monotonic() + timeout
        with self._lock:
            if step is not None and barrier.last_step is not None:
                barrier.last_step, barrier.turned_away = step, False
                self._wake()
                wait_for(reached_step)
            barrier.last_step = None
            wait_for(lambda: not self._behind(barrier))

    def lift(self, barrier: Barrier) -> None:
        with self._lock:
            self._barriers.remove(barrier)
            self._wake()

    def set_paused(self, tags: Iterable[str]) -> None:
        with self._lock:
            self._paused = frozenset(tags)
            self._wake()

    @contextlib.contextmanager
    def exempt(self) -> Iterator[None]:
        """Grants every lease to this thread, which is running the callbacks of a change."""
        self._exempt_thread = get_ident()
        try:
            yield
        finally:
            self._exempt_thread = None

    @property
    def is_exempt(self) -> bool:
        return self._exempt_thread == get_ident()

    @property
    def is_leased(self) -> bool:
        """Whether the caller is inside a lease of the program's own."""
        with self._lock:
            return any(not lease.is_standing for lease in self._around(_innermost.get(), False))

    @contextlib.contextmanager
    def watched(self, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._watchers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._watchers.remove(wake)

    def lease_timeout(self, lease: Lease) -> DeadlineExceeded:
        paused = self._paused if lease.tags is None else self._paused & lease.tags
        cause = f"{', '.join(sorted(paused))} stayed paused" if paused else "a pause is under way"
        return DeadlineExceeded(
            Reason.LEASE_TIMEOUT, f"No lease within {lease.timeout:g} s: {cause}."
        )

    def _admits(self, lease: Lease, around: list[Lease], step: int) -> bool:
        if self.is_exempt:
            return True
        blocking = [
            barrier
            for barrier in self._barriers
            if _overlap(barrier.tags, lease.tags)
            and not any(_overlap(barrier.tags, outer.tags) for outer in around)
            and not (barrier.last_step is not None and self.step <= step <= barrier.last_step)
        ]
        for barrier in blocking:
            if not barrier.turned_away:
                barrier.turned_away = True
                self._changed.notify_all()
        paused = _overlap(self._paused, lease.tags)
        if paused and not lease.waits_for_resume:
            names = ", ".join(sorted(self._paused & (lease.tags or self._paused)))
            raise FailedPrecondition(
                Reason.TAG_PAUSED,
                f"Cannot add to or move from a paused tag ({names}). Resume it first, or do this "
                "inside memory.lease(), which waits.",
            )
        return not (blocking or paused)

    def _around(self, outer: Lease | None, is_async: bool) -> list[Lease]:
        """The leases that cannot end while the caller waits: its context's, and its thread's."""
        me = get_ident()
        found = [] if is_async else [lease for lease in self.held if lease.thread == me]
        while outer is not None:
            if outer in self.held:
                found.append(outer)
            outer = outer.outer
        return found

    def _behind(self, barrier: Barrier) -> list[Lease]:
        return [lease for lease in self.held if _overlap(barrier.tags, lease.tags)]

    def _wake(self) -> None:
        self._changed.notify_all()
        for wake in self._watchers:
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                wake()

    def _drain_timeout(self, barrier: Barrier, timeout: float) -> Exception:
        leases = self._behind(barrier)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads = ", ".join(sorted({names.get(x.thread, str(x.thread)) for x in leases}))
        if any(lease.is_standing for lease in leases):
            return FailedPrecondition(
                Reason.NO_SAFE_POINT,
                f"The program reached no optimizer step or outermost forward call in {timeout:g} s "
                f"(in {threads}), so it was not paused. Wait longer, or mark its work with "
                "memory.lease() and start it without `tensoryard run`.",
            )
        cause = (
            f"{threads} still held a lease"
            if leases
            else f"it was at step {self.step}, not parked after step {barrier.last_step},"
        )
        return DeadlineExceeded(
            Reason.DRAIN_TIMEOUT,
            f"Nothing was paused: {cause} after {timeout:g} s. Wait longer, or call "
            "memory.safe_point() inside long leases.",
        )


def _overlap(first: Tags, second: Tags) -> bool:
    if first is None or second is None:
        return first != frozenset() and second != frozenset()
    return not first.isdisjoint(second)


def _union(tag_sets: Iterable[Tags]) -> Tags:
    union: frozenset[str] = frozenset()
    for tags in tag_sets:
        if tags is None:
            return None
        union |= tags
    return union
