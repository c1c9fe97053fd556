"""Carries out the agent's commands. Each change runs on a thread of its own, in order."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from tensoryard.api.memory.v1 import link_pb2, workload_pb2
from tensoryard.errors import Aborted, Error, Internal, InvalidArgument, Reason
from tensoryard.link import frames as link
from tensoryard.memory import native, torch_cache
from tensoryard.memory.pausing import changes
from tensoryard.memory.pausing.measure import Meter
from tensoryard.memory.workload import Workload

_log = logging.getLogger(__name__)

_REMEMBERED = 1024

# A reply, and torch's cached bytes for the status that goes with it. None sends no status.
Send = Callable[[link_pb2.Reply, dict[str, int] | None], None]


@dataclass(frozen=True)
class _Committed:
    change_id: str
    report: workload_pb2.Report
    undo: changes.Request | None


class _Running:
    def __init__(self, ttl_seconds: float) -> None:
        self.commands: queue.SimpleQueue[link_pb2.Command] = queue.SimpleQueue()
        self.cancelled = threading.Event()
        self._ttl_seconds = ttl_seconds
        self.renew()

    def renew(self) -> None:
        self._expires = time.monotonic() + self._ttl_seconds

    def next(self) -> link_pb2.Command | None:
        """None once the agent has been silent for the time to live."""
        while True:
            try:
                return self.commands.get(timeout=max(0, self._expires - time.monotonic()))
            except queue.Empty:
                if time.monotonic() >= self._expires:
                    return None


class Commands:
    """Outlives any one connection, so that a restarted agent can finish what it began."""

    def __init__(self, workload: Workload, in_group: bool, send: Send) -> None:
        self._workload, self._in_group, self._send = workload, in_group, send
        self._lock = threading.Lock()
        self._running: dict[str, _Running] = {}
        self._committed: dict[str, _Committed] = {}  # by request key, oldest first

    def renew(self, change_ids: list[str]) -> None:
        for change_id in change_ids:
            if running := self._running.get(change_id):
                running.renew()

    def submit(self, command: link_pb2.Command) -> None:
        """Returns at once. The reply is sent when the work is done."""
        with self._lock:
            if running := self._running.get(command.change_id):
                running.renew()
                if command.abort:
                    running.cancelled.set()
                running.commands.put(command)
            elif command.HasField("begin"):
                running = self._running[command.change_id] = _Running(command.begin.ttl_seconds)
                _spawn(self._run_change, command, running)
            else:
                _spawn(self._run_alone, command)

    def _run_change(self, first: link_pb2.Command, running: _Running) -> None:
        steps = _Steps(self, first, running)
        command: link_pb2.Command | None = first
        try:
            while command is not None:
                reply = _answer(command, steps.take)
                if over := steps.over or reply.HasField("failure"):
                    steps.abort()
                # Staging and committing publish what they change as they go.
                self._send(reply, None if command.stage or command.commit else {})
                if over:
                    return
                command = running.next()
            _log.warning("The agent went silent during a pause or resume, which was dropped.")
        finally:
            steps.abort()
            with self._lock:
                del self._running[first.change_id]
            while not running.commands.empty():
                self._run_alone(running.commands.get())

    def _run_alone(self, command: link_pb2.Command) -> None:
        cached: dict[str, int] = {}

        def work(command: link_pb2.Command, reply: link_pb2.Reply) -> None:
            action = command.WhichOneof("action")
            if action == "describe":
                if command.describe:
                    cached.update(_describe_torch(reply))
            elif action == "trim":
                reply.report.CopyFrom(self._trim())
            elif action == "recall":
                self.recall(command.recall, reply)
            elif action == "abort":
                self._undo(command.change_id)
            elif action is None:
                raise InvalidArgument(
                    Reason.UNSUPPORTED_VERSION, "The workload's Tensoryard is too old for this."
                )
            else:
                raise _expired()

        self._send(_answer(command, work), cached)

    def begin(self, begin: link_pb2.Begin) -> changes.Change:
        request = changes.Request(list(begin.tags), begin.holder, begin.force, begin.if_generation)
        if begin.resume:
            return changes.Resume(self._workload, request)
        return changes.Pause(self._workload, request, self._in_group)

    def recall(self, prefix: str, reply: link_pb2.Reply) -> bool:
        with self._lock:
            found = [entry for key, entry in self._committed.items() if key.startswith(prefix)]
        if found:
            reply.report.CopyFrom(found[-1].report)
        return bool(found)

    def remember(
        self, first: link_pb2.Command, report: workload_pb2.Report, touched: list[str]
    ) -> None:
        undo = None
        if touched and not first.begin.resume:
            undo = changes.Request(touched, first.begin.holder, if_generation=report.generation)
        with self._lock:
            self._committed[first.begin.request_key] = _Committed(first.change_id, report, undo)
            if len(self._committed) > _REMEMBERED:
                del self._committed[next(iter(self._committed))]

    def _undo(self, change_id: str) -> None:
        with self._lock:
            found = [item for item in self._committed.items() if item[1].change_id == change_id]
        for key, committed in found:
            if committed.undo:
                changes.run(changes.Resume(self._workload, committed.undo))
            with self._lock:
                self._committed.pop(key, None)

    def _trim(self) -> workload_pb2.Report:
        meter = Meter(torch_cache.devices())
        torch_cache.empty(collect_ipc=True)
        return workload_pb2.Report(devices=meter.read(), generation=self._workload.generation)


class _Steps:
    """One change, as the agent's commands move it along."""

    def __init__(self, commands: Commands, first: link_pb2.Command, running: _Running) -> None:
        self._commands, self._first, self._running = commands, first, running
        self._change: changes.Change | None = None
        self._parked = first.begin.resume
        self._staged = False
        self.over = False

    def take(self, command: link_pb2.Command, reply: link_pb2.Reply) -> None:
        change = self._change
        if command.abort:
            self.over = True
        elif change is None:
            self.over = self._commands.recall(command.begin.request_key, reply)
            if not self.over:
                self._change = self._commands.begin(command.begin)
                self._change.cancelled = self._running.cancelled
        elif command.HasField("park"):
            step = command.park.step if command.park.HasField("step") else None
            change.park(step, command.park.timeout_seconds)
            self._parked = True
        elif command.stage and self._parked:
            if not self._staged:
                change.stage()
            self._staged = True
        elif command.commit and self._staged:
            report = change.commit()
            self._change, self.over = None, True
            self._commands.remember(self._first, report, change.touched)
            reply.report.CopyFrom(report)
        else:
            raise _expired()

    def abort(self) -> None:
        change, self._change = self._change, None
        if change:
            change.abort()


def _answer(
    command: link_pb2.Command, work: Callable[[link_pb2.Command, link_pb2.Reply], None]
) -> link_pb2.Reply:
    reply = link_pb2.Reply(command_id=command.command_id)
    try:
        if command.HasField("expire_time") and time.time_ns() > command.expire_time.ToNanoseconds():
            raise _expired()
        work(command, reply)
    except Error as error:
        reply.failure.CopyFrom(link.to_failure(error))
    except Exception as error:
        _log.exception("A command from the agent failed.")
        bug = Internal(Reason.BUG, f"{error!r}. The workload's log has the traceback.")
        reply.failure.CopyFrom(link.to_failure(bug))
    return reply


def _describe_torch(reply: link_pb2.Reply) -> dict[str, int]:
    for device, counters in torch_cache.counters().items():
        reply.allocator_stats.add(device=native.device_name(device), counters=counters)
    return {native.device_name(d): size for d, size in torch_cache.unused_bytes().items()}


def _expired() -> Error:
    return Aborted(Reason.EXPIRED, "The change expired, and the workload carried on. Try again.")


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="tensoryard-command", daemon=True).start()
