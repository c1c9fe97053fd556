"""The Unix socket where workloads attach."""

import contextlib
import errno
import hashlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensoryard.agent.workloads import identity
from tensoryard.agent.workloads.member import title
from tensoryard.agent.workloads.names import Names
from tensoryard.agent.workloads.roster import Roster
from tensoryard.agent.workloads.session import Session
from tensoryard.api.memory.v1.link_pb2 import AgentFrame, WorkloadFrame
from tensoryard.api.memory.v1.workload_pb2 import Workload
from tensoryard.errors import Error, FailedPrecondition, Reason
from tensoryard.link import frames as link
from tensoryard.rpc.address import Address

MAX_CONNECTIONS = 2048

_log = logging.getLogger(__name__)
_HELLO_SECONDS = 5.0


class Listener:
    def __init__(self, roster: Roster, names: Names, stuck_seconds: float) -> None:
        self._roster, self._names, self._stuck_seconds = roster, names, stuck_seconds
        self._slots = threading.Semaphore(MAX_CONNECTIONS)

    @contextlib.contextmanager
    def listening(self, path: Path) -> Iterator[None]:
        with _bind(path) as server:
            thread = threading.Thread(target=self._accept, args=(server,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                server.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _accept(self, server: socket.socket) -> None:
        while True:
            try:
                connection, _ = server.accept()
            except OSError as error:
                if error.errno == errno.EINVAL:  # shut down
                    return
                _log.error("cannot accept a workload", extra={"error": str(error)})
                time.sleep(0.5)
                continue
            if self._slots.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
                try:
                    self._follow(connection, stream)
                except Error as error:
                    _log.warning("workload refused", extra={"error": str(error)})
                    connection.sendall(link.encode(AgentFrame(refusal=link.to_failure(error))))
        finally:
            self._slots.release()

    def _follow(self, connection: socket.socket, stream: BinaryIO) -> None:
        connection.settimeout(_HELLO_SECONDS)
        first = link.read(stream, WorkloadFrame)
        connection.settimeout(None)
        version = _agree(list(first.hello.versions))
        session = self._open_session(connection, first)
        with session.silenced():  # The welcome must come before any command.
            self._roster.add(session)
            session.write(AgentFrame(welcome=version))
        fields = {"workload": title(session.view), "pid": session.process.pid}
        _log.info("attached", extra=fields | {"owner": session.view.verified.owner})
        try:
            while True:
                frame = link.read(stream, WorkloadFrame)
                session.receive(frame, lambda: self._roster.announce(session))
        finally:
            self._roster.remove(session)
            session.close()
            _log.info("detached", extra=fields)

    def _open_session(self, connection: socket.socket, first: WorkloadFrame) -> Session:
        link.check_claims(first.hello.claims)
        process, verified = identity.identify_peer(connection)
        self._names.add_to(verified)
        facts = (verified.owner, process.pid, process.started, first.hello.incarnation)
        view = Workload(
            workload_id=hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
            verified=verified,
            claimed=first.hello.claims,
            status=first.status,
            responsive=True,
        )
        return Session(connection, process, view, self._stuck_seconds)


def _agree(offered: list[int]) -> int:
    if shared := set(offered) & set(link.VERSIONS):
        return max(shared)
    raise FailedPrecondition(
        Reason.UNSUPPORTED_VERSION,
        f"The workload speaks link versions {offered[:8]} and the agent {list(link.VERSIONS)}. "
        "Upgrade the older Tensoryard.",
    )


def _bind(path: Path) -> socket.socket:
    if path.exists():
        Address(str(path), None).check_free("--socket")
    server = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        if path.parent.stat().st_uid not in (0, os.geteuid()):
            raise OSError("its folder belongs to another user")
        if path.is_socket():
            path.unlink()
        server.bind(str(path))
        path.chmod(0o666)  # Anyone may offer their own memory. The folder's mode can narrow that.
        server.listen(socket.SOMAXCONN)
    except OSError as error:
        server.close()
        raise FailedPrecondition(
            Reason.BAD_CONFIGURATION,
            f"Cannot listen on {path}: {error.strerror or error}. Choose another with --socket.",
        ) from None
    return server
