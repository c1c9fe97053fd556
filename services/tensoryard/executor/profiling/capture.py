"""Profiles one principal's steps. The profiler sees the whole process, so this is process-wide.

During a capture, its owner's steps and everyone else's take turns. All that the devices do during
one of the owner's steps is then the owner's, and `capture_filter` can drop the rest by time alone.
"""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax

from tensoryard.errors import FailedPrecondition, Reason, ResourceExhausted, StateLost
from tensoryard.executor.profiling import capture_filter
from tensoryard.executor.profiling.internals import hlo_module, start_profiler
from tensoryard.rpc.call import Call
from tensoryard.sizes import MiB, format_size

if TYPE_CHECKING:
    from tensoryard.executor.compiler.executable import Executable

MAX_SECONDS = 600.0
MAX_STEPS = 1000
# The profiler keeps its events in memory, and they grow with the time that anyone's steps run.
MAX_BUSY_SECONDS = 60.0
MAX_TRACE_BYTES = 512 * MiB
KEPT_SECONDS = 600.0


@dataclass(eq=False)
class Capture:
    """One profile of a principal's runs, recorded from its creation until `ending` is set.

    Attributes:
        ran: The numbers of the steps, by what they ran.
        limit: The one that ended it, in words.
        raw: The unfiltered trace, once `ended` is set.
    """

    principal: str
    request_id: str
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    steps: int = 0
    open_steps: int = 0
    ran: dict["Executable", list[int]] = field(default_factory=dict)
    busy_seconds: float = 0.0
    limit: str = ""
    raw: bytes = b""
    ending: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    read: threading.Event = field(default_factory=threading.Event)

    def end(self, limit: str = "") -> None:
        if not self.ending.is_set():
            self.limit = limit
            self.ending.set()


class Profiler:
    """Makes one capture at a time. The `Runner` tells it of every run."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = Counter[str]()  # steps, by principal
        self._waiting: list[object] = []
        self._current: Capture | None = None
        self._unread: dict[str, Capture] = {}  # the latest of each principal

    @contextmanager
    def step(self, call: Call, name: str, executable: "Executable") -> Iterator[None]:
        """Goes around every run on a device, up to the moment when its results are ready."""
        with self._changed:
            if self._current:
                self._wait_turn(call)
            capture, number = self._current, self._number(call.principal, executable)
            self._running[call.principal] += 1
        began = time.monotonic()
        try:
            if number is None:
                yield
            else:
                with jax.profiler.StepTraceAnnotation(name, step_num=number):
                    yield
        finally:
            with self._changed:
                self._running[call.principal] -= 1
                if capture:
                    capture.open_steps -= number is not None
                    capture.busy_seconds += time.monotonic() - began
                    if capture.busy_seconds > MAX_BUSY_SECONDS:
                        capture.end(f"{MAX_BUSY_SECONDS:g} s of work on the executor")
                if self._current:
                    self._changed.notify_all()

    def start(self, principal: str, request_id: str) -> Capture:
        with self._changed:
            if current := self._current:
                if request_id and (current.principal, current.request_id) == (
                    principal,
                    request_id,
                ):
                    return current
                whose = "of yours" if current.principal == principal else "for another user"
                raise FailedPrecondition(
                    Reason.PROFILER_BUSY,
                    f"A capture {whose} is running, and the executor makes one at a time. "
                    f"Try again when it has ended, in at most {MAX_SECONDS:g} s.",
                )
            stop = start_profiler()
            if earlier := self._unread.get(principal):
                earlier.read.set()
            capture = self._current = self._unread[principal] = Capture(principal, request_id)
        threading.Thread(
            target=self._watch, args=(capture, stop), name="capture", daemon=True
        ).start()
        return capture

    def stop(self, capture_id: str, call: Call) -> Capture:
        """Ends a capture, unless a limit has. It is kept until its `read` is set."""
        capture = self._unread.get(call.principal)
        if capture is None or capture.id != capture_id or capture.read.is_set():
            raise StateLost(
                Reason.STATE_LOST,
                f"You have no capture {capture_id[:80]!r}: it was read or replaced, it ended over "
                f"{KEPT_SECONDS:g} s ago, or the executor restarted. Profile again.",
            )
        with self._changed:
            capture.end()
        call.wait(capture.ended.wait)
        return capture

    def _number(self, principal: str, executable: "Executable") -> int | None:
        """That of a step that is about to start, if it is to be in the trace."""
        capture = self._current
        if capture is None or capture.principal != principal:
            return None
        if capture.steps == MAX_STEPS:
            capture.end(f"{MAX_STEPS} steps")
        if capture.ending.is_set():
            return None
        capture.ran.setdefault(executable, []).append(capture.steps)
        capture.steps += 1
        capture.open_steps += 1
        return capture.steps - 1

    def _wait_turn(self, call: Call) -> None:
        """First come, first served, so that neither side can keep the other out."""
        ticket = object()
        self._waiting.append(ticket)
        try:
            while self._current and (self._waiting[0] is not ticket or self._clashes(call)):
                self._changed.wait(0.05)
                call.check()
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()

    def _clashes(self, call: Call) -> bool:
        assert self._current is not None
        owners = self._running[self._current.principal]
        mine = call.principal == self._current.principal
        return (self._running.total() - owners if mine else owners) > 0

    def _watch(self, capture: Capture, stop: Callable[[], bytes]) -> None:
        if not capture.ending.wait(MAX_SECONDS):
            capture.end(f"{MAX_SECONDS:g} s")
        try:
            with self._changed:  # A step that is cut off would have no mark.
                self._changed.wait_for(lambda: not capture.open_steps, MAX_BUSY_SECONDS)
            capture.raw = stop()
        finally:
            with self._changed:
                self._current = None
                self._changed.notify_all()
            capture.ended.set()
        capture.read.wait(KEPT_SECONDS)
        with self._changed:
            if self._unread.get(capture.principal) is capture:
                del self._unread[capture.principal]


def trace_of(capture: Capture) -> bytes:
    """What the owner of a capture that has ended may see of it, as a serialized XSpace."""
    if len(capture.raw) > MAX_TRACE_BYTES:
        capture.read.set()
        raise ResourceExhausted(
            Reason.LIMIT_EXCEEDED,
            f"The trace is over the limit of {format_size(MAX_TRACE_BYTES)}. Profile fewer steps.",
        )
    programs = {hlo_module(one.compiled.xla): steps for one, steps in capture.ran.items()}
    return capture_filter.own_steps(capture.raw, programs)


profiler = Profiler()
step = profiler.step
