"""Sessions, and a call's tensors on their way in and out: as data, or behind handles."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from blake3 import blake3

from tensoryard.api.executor.v1.program_pb2 import Tensor, TensorSpec
from tensoryard.errors import Reason, ResourceExhausted, StateLost
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.layout import Layout
from tensoryard.executor.runner import Runner
from tensoryard.executor.state.budget import SESSIONS
from tensoryard.executor.state.store import StoredTensor, TensorStore
from tensoryard.program import tensors, validate
from tensoryard.rpc.call import Call

MAX_ID_LENGTH = 128
MAX_SESSIONS = 256  # for one principal; only those that hold a tensor or serve a call count
MAX_HANDLES = 2 * validate.MAX_TENSORS  # for one principal: the inputs and outputs of one call


@dataclass
class Session:
    """One connection's handles, for the servicers. `siblings` are all sessions of its principal."""

    table: "Sessions"
    siblings: dict[str, "Session"]
    store: TensorStore
    used_at: float = 0.0
    calls: int = 0

    def receive(self, sent: Sequence[Tensor]) -> tuple[list[TensorSpec], Iterator[Any]]:
        """The inputs' specs, and their arrays, to take once a program has accepted the specs."""
        validate.check_count(sent, validate.MAX_TENSORS, "inputs")
        given = [(x, self.get(x.handle) if x.handle else None) for x in sent[:]]
        specs = [(held or tensor).spec for tensor, held in given]
        return specs, (held.array if held else _host_array(tensor) for tensor, held in given)

    def send(
        self, into: Any, outputs: Iterable[tuple[Any, jax.Array]], keep: Collection[int], call: Call
    ) -> None:
        """Adds specs and arrays to a reply's field. Those that are kept or large go as handles."""
        handles, room = [], tensors.INLINE_BYTES
        try:
            for position, (spec, array) in enumerate(outputs):
                size = tensors.size_bytes(spec)
                if position not in keep and size <= room:
                    room -= size
                    into.add(spec=spec, data=np.asarray(array).tobytes())
                else:
                    with self.store.charging(size, call):
                        handles.append(self._put(secrets.token_hex(16), spec, array))
                    into.add(spec=spec, handle=handles[-1])
            if handles:
                call.check()
        except Exception:  # Nobody will learn of these handles.
            self.store.release(handles)
            raise

    def write(self, request_id: str, spec: TensorSpec, chunks: Iterable[bytes], call: Call) -> str:
        """Receives a tensor. The same request with the same contents gets the same handle."""
        validate.check_spec(spec, "the tensor")
        size, filled, allocating = tensors.size_bytes(spec), 0, self.table.runner.budget.allocating
        name = blake3(f"{request_id or secrets.token_hex()} {tensors.describe(spec)}".encode())
        with self.store.charging(size, call):
            memory = allocating(lambda: arrays.host_buffer(size))
            for chunk in chunks:
                start, filled = filled, filled + len(chunk)
                if filled > size:
                    break
                memory[start:filled] = chunk
                name.update(chunk)
            arrays.check_size(spec, filled, "The tensor")
            host, layout = arrays.from_bytes(spec, memory), self.store.layout
            array = allocating(lambda: layout.put(host, layout.replicated))
            return self._put(name.hexdigest(16), spec, array)

    def get(self, handle: str) -> StoredTensor:
        if (held := self.store.tensors.get(handle)) is None:
            raise StateLost(
                Reason.STATE_LOST,
                f"The tensor {handle[:80]!r} is not in this session: it was released, the session "
                f"was idle for {self.table.idle_seconds:g} s, or the executor restarted. "
                "Send or compute it again.",
            )
        return held

    def _put(self, handle: str, spec: TensorSpec, array: jax.Array) -> str:
        with self.table.lock:
            self.store.release([handle])
            if sum(len(one.store.tensors) for one in self.siblings.values()) >= MAX_HANDLES:
                raise ResourceExhausted(
                    Reason.LIMIT_EXCEEDED,
                    f"You hold {MAX_HANDLES} handles, the limit. Release some.",
                )
            self.store.put(handle, spec, array)
        return handle


class Sessions:
    """All sessions. Their tensors share the device's budget, with `quota_bytes` at most for one."""

    def __init__(
        self,
        layout: Layout,
        runner: Runner,
        quota_bytes: int | None,
        idle_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._layout, self.runner, self._quota_bytes = layout, runner, quota_bytes
        self.idle_seconds, self._clock, self.lock = idle_seconds, clock, threading.RLock()
        self._owned: dict[str, dict[str, Session]] = {}  # by principal, and then by id

    def count(self) -> int:
        return sum(map(len, list(self._owned.values())))

    @contextmanager
    def use(self, principal: str, session_id: str) -> Iterator[Session]:
        """A session, which cannot expire meanwhile. It exists while it is used or holds tensors."""
        validate.check_count(session_id, MAX_ID_LENGTH, "characters in session_id")
        with self.lock:
            owned = self._owned.setdefault(principal, {})
            if (session := owned.get(session_id)) is None:
                if len(owned) >= MAX_SESSIONS:
                    raise ResourceExhausted(
                        Reason.LIMIT_EXCEEDED,
                        f"You have {MAX_SESSIONS} sessions, the limit. Close a connection.",
                    )
                store = TensorStore(self._layout, self.runner, SESSIONS, self._quota_bytes)
                session = owned[session_id] = Session(self, owned, store)
            session.calls += 1
        try:
            yield session
        finally:
            with self.lock:
                session.calls -= 1
                session.used_at = self._clock()
                if not (session.calls or session.store.tensors):
                    del owned[session_id]

    def close(self, principal: str, session_id: str) -> None:
        with self.lock:
            if session := self._owned.get(principal, {}).get(session_id):
                session.store.clear()
                if not session.calls:
                    del session.siblings[session_id]

    def expire(self) -> None:
        """Ends the sessions that have been idle too long."""
        with self.lock:
            for principal, owned in self._owned.items():
                for session_id, session in list(owned.items()):
                    if not session.calls and self._clock() - session.used_at >= self.idle_seconds:
                        self.close(principal, session_id)


def _host_array(tensor: Tensor) -> Any:
    """An executable moves this to the device faster than `jax.device_put` would."""
    spec, data = tensor.spec, tensor.data
    arrays.check_size(spec, len(data), "An input")
    return arrays.from_bytes(spec, data)
