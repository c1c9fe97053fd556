"""The agent's end of one workload's link."""

import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from tensoryard.agent.workloads.identity import Process
from tensoryard.agent.workloads.member import title
from tensoryard.api.memory.v1.link_pb2 import AgentFrame, Command, Ping, Reply, WorkloadFrame
from tensoryard.api.memory.v1.workload_pb2 import Workload
from tensoryard.errors import DeadlineExceeded, Error, Reason, Unavailable
from tensoryard.link import frames as link


class Session:
    """A workload is pinged while it owes a reply, and is stuck if it ignores that for long."""

    def __init__(
        self, connection: socket.socket, process: Process, view: Workload, stuck_seconds: float
    ) -> None:
        self.process, self.view = process, view
        self._connection, self._stuck_seconds = connection, stuck_seconds
        self._lock = threading.RLock()
        self._command_ids = itertools.count(1)
        self._pending: dict[int, Future[Reply]] = {}
        self._open_changes: set[str] = set()
        self._latest_change = ""
        self._descriptions: dict[bool, Future[Reply]] = {}
        self._pinged_at: float | None = None  # of a ping that nothing has followed
        self._closed = False

    def send(self, command: Command) -> Future[Reply]:
        answer: Future[Reply] = Future()
        frame = AgentFrame(command=command)
        with self._lock:
            if command.commit or command.abort:
                self._open_changes.discard(command.change_id)
            frame.command.command_id = next(self._command_ids)
            if not command.abort:  # An abort is right however late it is read.
                expiry = time.time_ns() + int(self._stuck_seconds * 1e9)
                frame.command.expire_time.FromNanoseconds(expiry)
            if self._closed:
                answer.set_exception(self._lost())
            elif self._is_stuck:
                if command.abort and command.change_id == self._latest_change:
                    self.write(frame)  # for when it wakes
                answer.set_exception(self._stuck())
            else:
                if command.HasField("begin"):
                    frame.command.begin.ttl_seconds = self._stuck_seconds
                    self._open_changes.add(command.change_id)
                    self._latest_change = command.change_id
                self._pending[frame.command.command_id] = answer
                self.write(frame)
        return answer

    def describe(self, in_detail: bool) -> Future[Reply]:
        with self._lock:  # One question at a time, so that a stopped workload's socket never fills.
            answer = self._descriptions.get(in_detail)
            if answer is None or answer.done():
                answer = self._descriptions[in_detail] = self.send(Command(describe=in_detail))
            return answer

    def tick(self) -> None:
        with self._lock:
            if self._is_stuck:
                self._fail_pending(self._stuck())
            elif self._pinged_at is None and (self._pending or self._open_changes):
                self._pinged_at = time.monotonic()
                self.write(AgentFrame(ping=Ping(change_ids=self._open_changes)))

    def receive(self, frame: WorkloadFrame, on_news: Callable[[], None]) -> None:
        with self._lock:
            self._pinged_at = None
            answer = self._pending.pop(frame.reply.command_id, None)
        if frame.HasField("status"):
            view = Workload()
            view.CopyFrom(self.view)
            view.status.CopyFrom(frame.status)
            self.view = view
            on_news()
        if answer and frame.reply.HasField("failure"):
            answer.set_exception(link.to_error(frame.reply.failure, f"{title(self.view)}: "))
        elif answer:
            answer.set_result(frame.reply)

    def silenced(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads from writing."""
        return self._lock

    def write(self, frame: AgentFrame) -> None:
        data = link.encode(frame)
        with self._lock, contextlib.suppress(OSError):
            if self._connection.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) == len(data):
                return
        self.close()  # If the workload is alive, it dials again once it reads.

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._fail_pending(self._lost())
                with contextlib.suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)

    @property
    def _is_stuck(self) -> bool:
        return bool(self._pinged_at and time.monotonic() - self._pinged_at > self._stuck_seconds)

    def _fail_pending(self, error: Error) -> None:
        pending, self._pending = self._pending, {}
        for answer in pending.values():
            answer.set_exception(error)

    def _lost(self) -> Error:
        return Unavailable(
            Reason.WORKLOAD_LOST, f"{title(self.view)} exited or detached before it answered."
        )

    def _stuck(self) -> Error:
        return DeadlineExceeded(
            Reason.WORKLOAD_STUCK,
            f"{title(self.view)} (pid {self.process.pid}) has not answered for "
            f"{self._stuck_seconds:g} s. It may be stopped, or in a call that holds the GIL.",
        )
