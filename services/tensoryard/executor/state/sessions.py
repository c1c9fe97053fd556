"""Sessions, and the tensors that they hold on the device behind handles."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
from blake3 import blake3

from tensoryard.api.executor.v1.program_pb2 import TensorSpec
from tensoryard.errors import Reason, ResourceExhausted, StateLost
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.layout import Layout
from tensoryard.executor.state.budget import Residency
from tensoryard.program import tensors, validate
from tensoryard.rpc.call import Call
from tensoryard.sizes import format_size

MAX_ID_LENGTH = 128
MAX_SESSIONS = 256  # for one principal; only those that hold a tensor or serve a call count
MAX_HANDLES = 2 * validate.MAX_TENSORS  # for one principal: the inputs and outputs of one call


@dataclass(frozen=True)
class Held:
    spec: TensorSpec
    array: jax.Array


@dataclass
class Session:
    principal: str
    used_at: float = 0.0
    calls: int = 0
    used_bytes: int = 0
    held: dict[str, Held] = field(default_factory=dict)


class Sessions:
    """All sessions. Their tensors share the device's budget, with `quota_bytes` at most for one."""

    def __init__(
        self,
        layout: Layout,
        residency: Residency,
        quota_bytes: int | None,
        idle_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._layout, self._residency, self._quota_bytes = layout, residency, quota_bytes
        self._idle_seconds, self._clock = idle_seconds, clock
        self._lock = threading.RLock()
        self._sessions = dict[tuple[str, str], Session]()
        self._session_counts, self._handle_counts = Counter[str](), Counter[str]()

    def count(self) -> int:
        return len(self._sessions)

    @contextmanager
    def use(self, principal: str, session_id: str) -> Iterator[Session]:
        """A session, which cannot expire meanwhile. It exists while it is used or holds tensors."""
        validate.check_count(session_id, MAX_ID_LENGTH, "characters in session_id")
        key = principal, session_id
        with self._lock:
            if (session := self._sessions.get(key)) is None:
                if self._session_counts[principal] >= MAX_SESSIONS:
                    raise ResourceExhausted(
                        Reason.LIMIT_EXCEEDED,
                        f"You have {MAX_SESSIONS} sessions, the limit. Close a connection.",
                    )
                session = self._sessions[key] = Session(principal)
                self._session_counts[principal] += 1
            session.calls += 1
        try:
            yield session
        finally:
            with self._lock:
                session.calls -= 1
                session.used_at = self._clock()
                if not (session.calls or session.held):
                    self._end(key)

    def close(self, principal: str, session_id: str) -> None:
        with self._lock:
            if session := self._sessions.get((principal, session_id)):
                self.release(session, list(session.held))
                if not session.calls:
                    self._end((principal, session_id))

    def expire(self) -> None:
        """Ends the sessions that have been idle too long."""
        with self._lock:
            for key, session in list(self._sessions.items()):
                if not session.calls and self._clock() - session.used_at >= self._idle_seconds:
                    self.close(*key)

    def write(
        self,
        session: Session,
        request_id: str,
        spec: TensorSpec,
        chunks: Iterable[bytes],
        call: Call,
    ) -> str:
        """Receives a tensor. The same request with the same contents gets the same handle."""
        validate.check_spec(spec, "the tensor")
        size, filled = tensors.size_bytes(spec), 0
        name = blake3(f"{request_id or secrets.token_hex()} {tensors.describe(spec)}".encode())
        with self._charging(session, size, call):
            memory = self._residency.allocating(lambda: arrays.host_buffer(size))
            for chunk in chunks:
                start, filled = filled, filled + len(chunk)
                if filled > size:
                    break
                memory[start:filled] = chunk
                name.update(chunk)
            arrays.check_size(spec, filled, "The tensor")
            host, layout = arrays.from_bytes(spec, memory), self._layout
            array = self._residency.allocating(lambda: layout.put(host, layout.replicated))
            return self._put(session, name.hexdigest(16), spec, array)

    def keep(self, session: Session, spec: TensorSpec, array: jax.Array, call: Call) -> str:
        with self._charging(session, array.nbytes, call):
            return self._put(session, secrets.token_hex(16), spec, array)

    def get(self, session: Session, handle: str) -> Held:
        if (held := session.held.get(handle)) is None:
            raise StateLost(
                Reason.STATE_LOST,
                f"The tensor {handle[:80]!r} is not in this session: it was released, the session "
                f"was idle for {self._idle_seconds:g} s, or the executor restarted. "
                "Send or compute it again.",
            )
        return held

    def release(self, session: Session, handles: Iterable[str]) -> None:
        with self._lock:
            for handle in handles:
                if held := session.held.pop(handle, None):
                    session.used_bytes -= held.array.nbytes
                    self._residency.remove_handle(held.array.nbytes)
                    self._handle_counts[session.principal] -= 1

    def _put(self, session: Session, handle: str, spec: TensorSpec, array: jax.Array) -> str:
        with self._lock:
            self.release(session, [handle])
            if self._handle_counts[session.principal] >= MAX_HANDLES:
                raise ResourceExhausted(
                    Reason.LIMIT_EXCEEDED,
                    f"You hold {MAX_HANDLES} handles, the limit. Release some.",
                )
            self._handle_counts[session.principal] += 1
            # A copy, because a part of a message keeps the whole of it alive.
            session.held[handle] = Held(TensorSpec(dtype=spec.dtype, shape=spec.shape), array)
        return handle

    @contextmanager
    def _charging(self, session: Session, size: int, call: Call) -> Iterator[None]:
        """Counts a tensor against the session's quota and the budget, unless the block fails."""
        with self._lock:
            used, limit = session.used_bytes, self._quota_bytes
            if limit is not None and used + size > limit:
                raise ResourceExhausted(
                    Reason.OUT_OF_MEMORY,
                    f"A tensor of {format_size(size)} does not fit: this session holds "
                    f"{format_size(used)} of {format_size(limit)}. "
                    "Release some tensors, or use a smaller batch.",
                    {"needed_bytes": used + size, "budget_bytes": limit},
                )
            session.used_bytes += size
        reserved = 0
        try:
            self._residency.add_handle(size, call)  # It may wait, and so not under the lock.
            reserved = size
            yield
        except BaseException:
            self._residency.remove_handle(reserved)
            with self._lock:
                session.used_bytes -= size
            raise

    def _end(self, key: tuple[str, str]) -> None:
        self._session_counts[self._sessions.pop(key).principal] -= 1
