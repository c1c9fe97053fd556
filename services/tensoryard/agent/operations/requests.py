"""Runs each request id once, and remembers how it ended."""

import hashlib
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cachetools import FIFOCache
from google.protobuf.message import Message

from tensoryard.agent import metrics
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.rpc.call import Call

M = TypeVar("M", bound=Message)

REMEMBERED = 4096


@dataclass(frozen=True)
class _Operation:
    """One request id: the hash of the request that used it, and how that ended."""

    key: str
    outcome: Future[Any] = field(default_factory=Future)


def id_key(principal: str, request_id: str) -> str:
    """The start of the key under which workloads remember a request."""
    return hashlib.sha256(repr((principal, request_id)).encode()).hexdigest()[:32]


class Operations:
    """Makes the servicer's RPCs safe to retry, and answers GetOperation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known = FIFOCache[str, _Operation](REMEMBERED)

    def run(self, request: Any, call: Call, work: Callable[[str], M]) -> M:
        """`work` gets the request's key. It outlasts the deadline, once it has begun to copy."""
        name = id_key(call.principal, request.request_id or uuid.uuid4().hex)
        contents = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
        key = name + hashlib.sha256(contents).hexdigest()[:16]
        while True:
            operation, is_mine = self._enter(name, key)
            if is_mine:
                return _work(operation, work, request.DESCRIPTOR.name.removesuffix("Request"))
            while not futures.wait([operation.outcome], 0.05).done:
                call.check()
            if not operation.outcome.exception():
                reply: M = operation.outcome.result()
                return reply

    def find(self, principal: str, request_id: str) -> Future[Any] | None:
        with self._lock:
            operation = self._known.get(id_key(principal, request_id))
        return operation.outcome if operation else None

    def _enter(self, name: str, key: str) -> tuple[_Operation, bool]:
        with self._lock:
            known = self._known.get(name)
            if known and known.key != key:
                raise InvalidArgument(
                    Reason.REQUEST_ID_REUSED,
                    "This request_id was used for a different request. Give each its own.",
                )
            if known and not (known.outcome.done() and known.outcome.exception()):
                return known, False
            self._known.pop(name, None)
            operation = self._known[name] = _Operation(key)
            return operation, True


def _work(operation: _Operation, work: Callable[[str], M], method: str) -> M:
    try:
        reply = work(operation.key)
    except Exception as error:
        metrics.FAILURES.labels(method, getattr(error, "reason", Reason.BUG)).inc()
        operation.outcome.set_exception(error)
        raise
    operation.outcome.set_result(reply)
    return reply
