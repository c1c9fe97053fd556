"""The truth about this process's memory: its tags, who holds them paused, and its generation."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tensoryard.api.memory.v1 import workload_pb2 as pb
from tensoryard.errors import Aborted, InvalidArgument, NotFound, Reason, ResourceExhausted
from tensoryard.link import protocol
from tensoryard.memory import native
from tensoryard.memory.pausing.gate import Gate
from tensoryard.memory.settings import BackupSettings

MAX_TAGS = 4096
SIZES = ("segments", "resident_bytes", "paused_bytes", "host_backup_bytes", "disk_backup_bytes")


@dataclass(frozen=True)
class Part:
    """The memory of a tag that asked for one kind of backup. Allocations go to a part."""

    tag: str
    backup: str
    readonly: bool

    @property
    def name(self) -> str:
        """In the native library."""
        return native.part_name(self.tag, self.backup, self.readonly)


@dataclass(eq=False)
class Tag:
    """Memory that is paused and resumed as one."""

    name: str
    parts: tuple[Part, ...] = ()
    holders: frozenset[str] = frozenset()  # It is paused while there is one.
    passing: "pb.Tag.State.ValueType | None" = None  # PAUSING or RESUMING
    # The holders that are the program itself, and the threads that paused for them.
    pausers: dict[str, threading.Thread] = field(default_factory=dict)
    may_discard: bool = True  # false once memory that must be kept shares a "none" part
    discarded: frozenset[str] = frozenset()  # the parts that its latest pause discarded
    # The storages that could not be adopted, and their sizes.
    skipped: weakref.WeakKeyDictionary[Any, int] = field(default_factory=weakref.WeakKeyDictionary)

    @property
    def is_resuming(self) -> bool:
        return self.passing == pb.Tag.STATE_RESUMING

    @property
    def skipped_bytes(self) -> int:
        storages = [reference() for reference in self.skipped.keyrefs()]  # safe on any thread
        return sum(self.skipped.get(each, 0) for each in storages if each is not None)

    @property
    def state(self) -> "pb.Tag.State.ValueType":
        return self.passing or (pb.Tag.STATE_PAUSED if self.holders else pb.Tag.STATE_ACTIVE)


@dataclass(eq=False)
class _Callback:
    """One callback, and the GPU that was current when it was given."""

    callback: Callable[[], object]
    tags: frozenset[str]
    gpu: int | None


class Callbacks:
    """The functions given to `on_pause`, or to `on_resume`, which a change runs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: list[_Callback] = []

    def add(self, callback: Callable[[], object], tags: Collection[str]) -> Callable[[], None]:
        if not callable(callback):
            raise TypeError(f"{self._name} takes a function first, and then tags.")
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        gpu = cuda.current_device() if cuda and cuda.is_initialized() else None
        entry = _Callback(callback, frozenset(tags), gpu)
        self._entries = [*self._entries, entry]

        def remove() -> None:
            self._entries = [other for other in self._entries if other is not entry]

        return remove

    def names(self, tag: str) -> bool:
        """Whether a callback was given for this very tag."""
        return any(tag in entry.tags for entry in self._entries)

    def run(self, tags: Collection[str]) -> None:
        for entry in self._entries:
            if entry.tags and entry.tags.isdisjoint(tags):
                continue
            try:
                # The agent's commands run on new threads, which start on GPU 0.
                gpu = entry.gpu
                with nullcontext() if gpu is None else sys.modules["torch"].cuda.device(gpu):
                    entry.callback()
            except (Exception, SystemExit) as error:
                name = getattr(entry.callback, "__qualname__", repr(entry.callback))
                raise Aborted(
                    Reason.CALLBACK_FAILED,
                    f"The {self._name} callback {name} raised {error!r}, so nothing changed.",
                ) from error


class Workload:
    """This process, as the calls of `tensoryard.memory` and the agent's commands see it."""

    def __init__(self) -> None:
        self.gate = Gate()
        self.settings = BackupSettings()
        self.tags: dict[str, Tag] = {}  # replaced, never changed, so that any thread may read it
        self.on_pause, self.on_resume = Callbacks("on_pause"), Callbacks("on_resume")
        self.release_unused: Callable[[Collection[str]], None] = lambda tags: None
        self._started = False
        self._forget_pauses()

    def _forget_pauses(self) -> None:
        self.generation = 1
        self.change_lock = threading.Lock()  # held from a change's staging to its end
        self.on_change: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._usage: tuple[native.PartUsage, ...] = ()
        self._transfers = 0

    def restart_in_child(self) -> None:
        """After a fork: the same tags, empty and active."""
        self._forget_pauses()
        self.gate.reset()
        self.tags = {name: Tag(name, tag.parts) for name, tag in self.tags.items()}
        for tag in self.tags.values():
            for part in tag.parts:
                _define_natively(part)

    def start(self) -> None:
        """Loads the native library, once."""
        with self._lock:
            if not self._started:
                self.settings.update_from_environment()
                # A graph whose buffers NCCL has registered can hang after a resume.
                os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
                self._started = True
                if (name := os.environ.get("TENSORYARD_PRELOAD_TAG")) and native.is_preloaded():
                    self.define(name, None, None)

    def define(self, name: str, backup: str | None, readonly: bool | None) -> Part:
        """The part of tag `name` with these options, made if need be. None is the default."""
        protocol.check_name("A tag", name)
        if backup not in (None, *native.BACKUPS):
            raise _invalid(f"backup must be one of {', '.join(native.BACKUPS)}, not {backup!r}.")
        if readonly and backup == "none":
            raise _invalid("Read-only memory keeps its backup, so it cannot have backup='none'.")
        part = Part(name, backup or "auto", bool(readonly))
        with self._lock:
            self.start()
            tag = self.tags.get(name) or Tag(name)
            if part in tag.parts:
                return part
            if not tag.parts and len(self.tags) >= MAX_TAGS:
                raise ResourceExhausted(
                    Reason.LIMIT_EXCEEDED, f"A process may have {MAX_TAGS} tags. Reuse one."
                )
            _define_natively(part)
            tag.parts += (part,)
            self.tags = dict(sorted((self.tags | {name: tag}).items()))
            self.on_change()
        return part

    def find(self, names: Collection[str]) -> list[Tag]:
        """The named tags, or all if none is named."""
        self.start()
        tags = self.tags
        if wrong := [type(name).__name__ for name in names if not isinstance(name, str)]:
            raise _invalid(f"Give each tag as a string, or none for all tags. Got a {wrong[0]}.")
        if unknown := [name for name in names if name not in tags]:
            known = f"The tags are {', '.join(map(repr, tags))}." if tags else "There are none yet."
            raise NotFound(Reason.UNKNOWN_TAG, f"There is no tag {unknown[0]!r}. {known}")
        return [tag for tag in tags.values() if not names or tag.name in names]

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Marks a long native call, during which `status` gives the figures from before it."""
        with self._lock:
            self._transfers += 1
        try:
            yield
        finally:
            with self._lock:
                self._transfers -= 1

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Makes the changes to tags within it appear at once, to leases and to the agent."""
        with self._lock:
            yield
            self.gate.set_paused(tag.name for tag in self.tags.values() if tag.holders)
            self.on_change()

    def usage(self) -> tuple[native.PartUsage, ...]:
        with self._lock:
            self.start()
            if not self._transfers:
                self._usage = native.usage()
            return self._usage

    @contextmanager
    def status(self) -> Iterator[pb.WorkloadStatus]:
        """No tag changes until the block ends, so statuses sent from it arrive in order."""
        with self._lock:
            rows = self.usage()
            status = pb.WorkloadStatus(
                state=_summarize([tag.state for tag in self.tags.values()]),
                generation=self.generation,
                step=self.gate.step,
                idle_seconds=self.gate.idle_seconds,
            )
            entries = {
                tag.name: status.tags.add(
                    name=tag.name,
                    state=tag.state,
                    backup=",".join(sorted({part.backup for part in tag.parts})),
                    readonly=all(part.readonly for part in tag.parts),
                    skipped_bytes=tag.skipped_bytes,
                    holders=sorted(tag.holders),
                )
                for tag in self.tags.values()
            }
            for row in rows:
                device = native.device_name(row.device)
                usages = entries[row.tag].usage
                usage = next((u for u in usages if u.device == device), None) or usages.add()
                usage.device = device
                for size in SIZES:
                    setattr(usage, size, getattr(usage, size) + getattr(row, size))
                if row.paused_bytes:
                    status.bytes_to_resume[device] += row.paused_bytes
            yield status


def parts_of(tags: Iterable[Tag]) -> list[str]:
    return [part.name for tag in tags for part in tag.parts]


def _define_natively(part: Part) -> None:
    native.define_tag(part.name, part.backup)
    if part.readonly:
        native.set_readonly(part.name)


def _summarize(states: list["pb.Tag.State.ValueType"]) -> "pb.WorkloadStatus.State.ValueType":
    if pb.Tag.STATE_PAUSING in states:
        return pb.WorkloadStatus.STATE_PAUSING
    if pb.Tag.STATE_RESUMING in states:
        return pb.WorkloadStatus.STATE_RESUMING
    if pb.Tag.STATE_PAUSED not in states:
        return pb.WorkloadStatus.STATE_ACTIVE
    if pb.Tag.STATE_ACTIVE in states:
        return pb.WorkloadStatus.STATE_PARTLY_PAUSED
    return pb.WorkloadStatus.STATE_PAUSED


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument(Reason.BAD_REQUEST, message)


WORKLOAD = Workload()
os.register_at_fork(after_in_child=WORKLOAD.restart_in_child)
