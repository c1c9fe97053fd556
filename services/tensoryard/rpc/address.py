"""Where a server listens or a client dials."""

import functools
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from tensoryard.errors import FailedPrecondition, InvalidArgument, Reason

# Each service's default gRPC port and metrics port.
DEFAULT_PORTS = {"agent": (7401, 9401), "executor": (7402, 9402), "profiles": (7403, 9403)}


@dataclass(frozen=True)
class Address:
    """A TCP host and port, or with no port, the path of a Unix socket."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text != "unix:":
            return cls(text.removeprefix("unix:"), None)
        host, _, port = text.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if host and "/" not in host and port.isdecimal() and int(port) < 65536:
            return cls(host, int(port))
        raise InvalidArgument(
            Reason.BAD_REQUEST, f"{text!r} is not an address. Write HOST:PORT or unix:PATH."
        )

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether traffic to this address stays on this machine."""
        if self.port is None or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @functools.cached_property
    def resolved(self) -> tuple["Address", ...]:
        """What a local address stands for. `localhost` is two, which two users may hold."""
        if self.host == "localhost" and self.port is not None:
            return Address("127.0.0.1", self.port), Address("::1", self.port)
        return (Address(self.host, self.port),)

    def check_free(self, flag: str) -> None:
        """Fails in one line if binding would fail; gRPC's own report names no cause."""
        try:
            if self.port is None:
                _check_socket_file(self.host)
            else:
                family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
                socket.create_server((self.host, self.port), family=family).close()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION,
                f"Cannot listen on {self}: {cause}. Free it, or choose another with {flag}.",
            ) from None


def _check_socket_file(path: str) -> None:
    """A socket file that nobody answers is left over, and may be replaced."""
    file = Path(path)
    file.parent.stat()
    if file.exists() and not file.is_socket():
        raise OSError("The file there is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return
    raise OSError("Another process is listening there")
