"""A service in a child process, which ends when its parent does."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from google.protobuf.descriptor import ServiceDescriptor

from tensoryard import extras
from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.rpc import private
from tensoryard.rpc.channel import Channel, Credentials

_STOP_SECONDS = 35.0  # a little over the default --drain-seconds
_SAVE_SECONDS = 600.0  # for an executor to write its trainers to disk


class ServerProcess:
    """A child server, for `PrivateServer` and `tensoryard up`. `wait_ready` sets its address."""

    def __init__(
        self,
        name: str,
        flags: Sequence[str],
        stderr: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        extras.require(name)
        self.name = name
        self.address = ""
        self.metrics_address: str | None = None
        # -P keeps a file in the user's folder from shadowing a module.
        serve = [sys.executable, "-P", "-m", "tensoryard", "serve", name]
        self.process = subprocess.Popen(
            [*serve, "--parent-pid", str(os.getpid()), *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=environment,
            start_new_session=True,  # Ctrl-C in a notebook is meant for the cell.
        )

    def wait_ready(self) -> bool:
        """False if the process exited instead."""
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(b'{"listen"'):
                ready = json.loads(line)
                self.address, self.metrics_address = ready["listen"], ready["metrics"]
                return True
        self.process.wait()
        return False

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_STOP_SECONDS + _SAVE_SECONDS * (self.name == "executor"))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.stdout:
            self.process.stdout.close()


class PrivateServer:
    """A server for this process alone, on a private socket, for a client that has no address.

    Its data goes when it stops, but for an executor's snapshots.
    """

    def __init__(self, name: str) -> None:
        extras.require(name)
        folder = private.make_folder()
        flags = [f"--listen=unix:{folder}/rpc", f"--data-dir={folder}/data", "--metrics=off"]
        # Settings meant for a shared server, such as its TLS files, do not apply.
        environment = {k: v for k, v in os.environ.items() if k not in _SHARED_SERVER_VARIABLES}
        if name == "executor":
            flags.append("--private")
            # Nobody else is waiting for its memory, so a pause in the work costs no tensors.
            environment.setdefault("TENSORYARD_SESSION_IDLE_SECONDS", "inf")
        with (folder / "log").open("wb") as log:
            server = ServerProcess(name, [*flags, "--drain-seconds=0"], log, environment)
        self.stop = weakref.finalize(self, _in_owner, os.getpid(), lambda: _stop(server, folder))
        if not server.wait_ready():
            last_words = _last_words((folder / "log").read_text(errors="replace"))
            self.stop()
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION, f"The private {name} service did not start: {last_words}"
            )
        self.pid = server.process.pid
        self.address = f"grpc://{server.address}"


def open_channel(
    name: str, service: ServiceDescriptor, address: str | None, credentials: Credentials
) -> Channel:
    """With no address, starts a private server."""
    if address:
        return Channel(name, service, address, credentials)
    return _PrivateChannel(name, service, credentials)


class _PrivateChannel(Channel):
    """A channel to a server of its own, which runs for as long as anything can still call it."""

    def __init__(self, name: str, service: ServiceDescriptor, credentials: Credentials) -> None:
        self._server = PrivateServer(name)
        super().__init__(name, service, self._server.address, credentials)
        # At exit this runs before the server stops, which gRPC would report on standard error.
        weakref.finalize(self, _in_owner, os.getpid(), self._channel.close)

    def close(self) -> None:
        super().close()
        self._server.stop()


_SHARED_SERVER_VARIABLES = {
    f"TENSORYARD_{flag}"
    for flag in ("TLS_CERT", "TLS_KEY", "CLIENT_CA", "TOKEN_FILE", "STORAGE", "HOSTS", "HOST_INDEX")
}


def _last_words(log: str) -> str:
    if "╭" in log:  # A bad flag is reported in a box of several lines.
        box = log.rpartition("╭")[2].splitlines()[1:-1]
        return " ".join(line.strip("│ ") for line in box)
    return log.strip().rpartition("\n")[2].removeprefix("error: ")


def _in_owner(owner_pid: int, clean_up: Callable[[], object]) -> None:
    if os.getpid() == owner_pid:  # A forked child's exit leaves its parent's server alone.
        clean_up()


def _stop(server: ServerProcess, folder: Path) -> None:
    server.stop()
    shutil.rmtree(folder, ignore_errors=True)
