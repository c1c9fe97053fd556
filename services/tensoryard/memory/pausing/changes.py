"""A pause or a resume, in steps that the agent can run across processes, all or none.

    begin -> park -> stage -> commit

Staging does everything that can fail, and until the commit an abort loses nothing. A local call
runs the same steps in a row.
"""

import contextlib
import logging
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tensoryard import host
from tensoryard.api.memory.v1 import workload_pb2 as pb
from tensoryard.errors import Aborted, Cancelled, Error, FailedPrecondition, Reason
from tensoryard.memory import native, torch_cache
from tensoryard.memory.pausing.gate import Barrier
from tensoryard.memory.workload import Callbacks, Tag, Workload, parts_of

# The agent's callers have another, so neither undoes the other's pause.
DEFAULT_HOLDER = "workload"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The arguments of a pause or a resume."""

    tags: Collection[str] = ()
    holder: str = DEFAULT_HOLDER
    force: bool = False
    if_generation: int = 0
    is_own: bool = False  # whether the program asks, and not the agent


class Change(ABC):
    """The steps that `Pause` and `Resume` share. `run` takes them, or the agent's commands do.

    One thread takes a change through all its steps. After any failure it must call `abort`.
    """

    def __init__(self, workload: Workload, request: Request) -> None:
        if workload.gate.is_exempt:
            raise FailedPrecondition(
                Reason.WOULD_DEADLOCK, "An on_pause or on_resume callback cannot pause or resume."
            )
        self.cancelled = threading.Event()
        self.touched: list[str] = []  # the tags whose holders the commit changed
        self._workload, self._request = workload, request
        self._tags = self._check()
        self._moving: list[Tag] = []  # the tags whose memory comes or goes
        self._locked = False
        self._meter = Meter(())
        self._staged = native.NativeReport()
        self._drain_seconds = 0.0

    def park(self, step: int | None, timeout: float) -> None:  # noqa: B027 (a resume needs none)
        """Waits until the program has stopped using the tags."""

    def stage(self) -> None:
        while not self._workload.change_lock.acquire(timeout=0.05):
            if self.cancelled.is_set():
                raise Cancelled(Reason.CALL_CANCELLED, "The change was called off.")
        self._locked = True
        self._tags = self._check()
        for tag in self._tags if self._request.is_own else ():
            tag.pausers = tag.pausers | {self._request.holder: threading.current_thread()}
        self._moving = [tag for tag in self._tags if bool(tag.holders) != bool(self._after(tag))]
        if self._moving:
            names = self._names
            self._meter = Meter(row.device for row in self._workload.usage() if row.tag in names)
            self._stage()

    def commit(self) -> pb.Report:
        moved = self._commit()
        devices = self._meter.read()
        self._adopt_holders()
        report = self._report(moved, devices)
        self._end()
        return report

    def abort(self) -> None:
        try:
            if self._moving:
                self._undo()
        finally:
            self._end()

    @abstractmethod
    def _after(self, tag: Tag) -> frozenset[str]:
        """The tag's holders once the change is made."""

    @abstractmethod
    def _stage(self) -> None: ...

    @abstractmethod
    def _commit(self) -> native.NativeReport:
        """Returns the rows of the bytes that moved."""

    @abstractmethod
    def _undo(self) -> None: ...

    @property
    def _names(self) -> list[str]:
        return [tag.name for tag in self._moving]

    @property
    def _parts(self) -> list[str]:
        return parts_of(self._moving)

    def _check(self) -> list[Tag]:
        wanted, found = self._request.if_generation, self._workload.generation
        if wanted not in (0, found):
            raise Aborted(
                Reason.STALE_GENERATION,
                f"The workload is at generation {found}, not {wanted}: another call has changed "
                "it. List it again before you decide.",
            )
        return self._workload.find(self._request.tags)

    def _adopt_holders(self) -> None:
        with self._workload.publishing():
            self.touched = [tag.name for tag in self._tags if tag.holders != self._after(tag)]
            self._workload.generation += bool(self.touched)
            for tag in self._tags:
                tag.holders, tag.passing = self._after(tag), None

    def _show(self, tags: list[Tag], passing: "pb.Tag.State.ValueType | None") -> None:
        if any(tag.passing != passing for tag in tags):
            with self._workload.publishing():
                for tag in tags:
                    tag.passing = passing

    def _end(self) -> None:
        self._show(self._moving, None)
        self._moving = []
        if self._locked:
            for tag in self._tags:
                tag.pausers = {h: thread for h, thread in tag.pausers.items() if h in tag.holders}
            self._locked = False
            self._workload.change_lock.release()

    def _call(self, callbacks: Callbacks) -> None:
        with self._workload.gate.exempt():
            callbacks.run(self._names)

    def _call_while_undoing(self, callbacks: Callbacks) -> None:
        try:
            self._call(callbacks)
        except Error:
            _log.exception("A callback failed while a change was being undone.")

    def _release_freed(self) -> None:
        """Makes torch hand back the segments of freed tensors, so that they are not moved."""
        self._workload.release_unused(self._names)
        if native.is_preloaded():
            torch_cache.empty()

    def _cover(self) -> None:
        if "torch" in sys.modules:
            from tensoryard.memory.pausing import guard

            guard.cover(self._moving)

    def _uncover(self, for_callbacks: bool = False) -> None:
        if guard := sys.modules.get("tensoryard.memory.pausing.guard"):
            guard.uncover(self._moving, for_callbacks)

    def _forget_backups(self) -> None:
        """The program is about to run, after which only a read-only part's backup is of use."""
        with self._workload.transferring():
            self._drop_writable_backups()
            if not self._workload.settings.keep_pinned:
                with contextlib.suppress(Error):
                    native.release_pinned()

    def _drop_writable_backups(self) -> None:
        native.drop_backups(p.name for tag in self._moving for p in tag.parts if not p.readonly)

    def _report(self, moved: native.NativeReport, devices: list[pb.DeviceReport]) -> pb.Report:
        staged = self._staged
        report = pb.Report(generation=self._workload.generation, devices=devices)
        report.phases.drain_seconds = self._drain_seconds + staged.sync_seconds
        report.phases.copy_seconds = staged.copy_seconds
        report.phases.map_seconds = staged.map_seconds + moved.map_seconds * (moved is not staged)
        for tag in self._tags:
            size = sum(row.moved_bytes for row in moved.rows if row.tag == tag.name)
            report.tags.add(
                name=tag.name,
                state=tag.state,
                changed=tag in self._moving,
                holders=sorted(tag.holders),
                freed_bytes=size if tag.holders else 0,
                restored_bytes=0 if tag.holders else size,
                copied_bytes=sum(row.copied_bytes for row in staged.rows if row.tag == tag.name),
                discarded=tag in self._moving and bool(tag.discarded),
            )
        return report


class Pause(Change):
    """Waits for leases, backs the tags up, and frees their memory."""

    def __init__(self, workload: Workload, request: Request, in_group: bool = False) -> None:
        super().__init__(workload, request)
        if native.is_preloaded():
            torch_cache.check_allocator()
        tags = frozenset(request.tags) or None
        self._barrier: Barrier | None = workload.gate.raise_barrier(tags, at_step=in_group)
        self._announced = [tag for tag in self._tags if not tag.holders]
        self._show(self._announced, pb.Tag.STATE_PAUSING)

    def park(self, step: int | None, timeout: float) -> None:
        assert self._barrier is not None
        started = time.perf_counter()
        # A rank that is paused already cannot run on, and need not.
        step = step if any(not tag.holders for tag in self._tags) else None
        self._workload.gate.drain(self._barrier, step, timeout, self.cancelled)
        self._drain_seconds = time.perf_counter() - started

    def _after(self, tag: Tag) -> frozenset[str]:
        return tag.holders | {self._request.holder}

    def _stage(self) -> None:
        self._show(self._moving, pb.Tag.STATE_PAUSING)
        self._call(self._workload.on_pause)
        self._release_freed()
        self._drop_writable_backups()
        self._workload.settings.apply()
        for tag in self._moving:
            self._choose_discards(tag)
        self._cover()
        with self._workload.transferring():
            self._staged = native.stage_pause(self._parts)

    def _choose_discards(self, tag: Tag) -> None:
        """Only a program that pauses a tag itself, or hears of its resume, can fill it again."""
        knows = self._request.is_own or self._workload.on_resume.names(tag.name)
        backup = "none" if knows and tag.may_discard else "auto"
        unwanted = {part.name for part in tag.parts if part.backup == "none"}
        for part in unwanted:
            native.define_tag(part, backup)
        in_use = {row.part for row in self._workload.usage()} if unwanted else set()
        tag.discarded = frozenset(unwanted & in_use if backup == "none" else ())

    def _commit(self) -> native.NativeReport:
        with self._workload.transferring():
            return native.commit_pause(parts_of(self._tags))

    def _undo(self) -> None:
        try:
            with self._workload.transferring():
                native.resume(self._parts)
        except Error:
            _log.exception("A pause could not be undone. The tags stay paused until a resume.")
            self._adopt_holders()
            return
        self._uncover()
        self._forget_backups()
        self._call_while_undoing(self._workload.on_resume)

    def _end(self) -> None:
        self._show(self._announced, None)
        self._announced = []
        super()._end()
        if self._barrier:
            self._workload.gate.lift(self._barrier)
            self._barrier = None


class Resume(Change):
    """Maps the tags again, and restores their contents."""

    _is_back = _callbacks_ran = False

    def _after(self, tag: Tag) -> frozenset[str]:
        return frozenset() if self._request.force else tag.holders - {self._request.holder}

    def _stage(self) -> None:
        self._show(self._moving, pb.Tag.STATE_RESUMING)
        self._release_freed()
        with self._workload.transferring():
            try:
                self._staged = native.resume(self._parts)
            except Error as error:
                if error.reason != Reason.OUT_OF_MEMORY:
                    raise
                self._workload.release_unused(list(self._workload.tags))
                torch_cache.empty()
                self._staged = native.resume(self._parts)
        self._is_back = True
        self._uncover(for_callbacks=True)
        self._call(self._workload.on_resume)
        self._callbacks_ran = True

    def _commit(self) -> native.NativeReport:
        self._uncover()
        self._forget_backups()
        return self._staged

    def _undo(self) -> None:
        if self._callbacks_ran:
            self._call_while_undoing(self._workload.on_pause)
        try:
            if self._is_back:
                self._cover()
            with self._workload.transferring():
                native.stage_pause(self._parts)  # The backups are still there: nothing is copied.
                native.commit_pause(self._parts)
        except Error:
            _log.exception("A resume could not be undone. The tags stay paused, but resident.")


class Meter:
    """Measures what a change or a trim did to each device, as the driver or kernel counts it."""

    def __init__(self, devices: Iterable[int]) -> None:
        self._before = _levels(sorted(set(devices)))

    def read(self) -> list[pb.DeviceReport]:
        return [
            pb.DeviceReport(
                device=native.device_name(device),
                free_bytes=host.machine_room().available if device == native.HOST else level,
                measured_bytes=level - self._before[device],
            )
            for device, level in _levels(self._before).items()
        ]


def _levels(devices: Iterable[int]) -> dict[int, int]:
    """A figure for each device that rises as memory is freed. A failed reading fails no change."""
    levels = {}
    for device in devices:
        try:
            native.device_name(device)
            is_host = device == native.HOST
            levels[device] = -host.resident_bytes() if is_host else native.gpu_free_bytes(device)
        except Error:
            continue
    return levels


def run(change: Change, timeout: float = 0) -> pb.Report:
    try:
        change.park(None, timeout)
        change.stage()
    except BaseException:
        change.abort()
        raise
    try:
        return change.commit()
    except BaseException:
        change.commit()  # Ctrl-C. Memory may have gone, so the only way is forward.
        raise
