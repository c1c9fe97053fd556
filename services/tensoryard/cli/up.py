"""`tensoryard up`: all three services on loopback, each in a process of its own."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tensoryard import extras
from tensoryard.cli.flags import AsJson, flag
from tensoryard.cli.output import print_table
from tensoryard.cli.serve.shell import default_data_root
from tensoryard.errors import Reason, Unavailable
from tensoryard.rpc.address import DEFAULT_PORTS, Address

if TYPE_CHECKING:
    from tensoryard.client.process import ServerProcess

_PORTS = {"min": 0, "max": 65533}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def up(
    port: Annotated[
        int, flag("--port", "The first of three ports in a row. 0 takes free ones.", **_PORTS)
    ] = DEFAULT_PORTS["agent"][0],
    metrics_port: Annotated[
        int, flag("--metrics-port", "Likewise, for /metrics.", **_PORTS)
    ] = DEFAULT_PORTS["agent"][1],
    data_dir: Annotated[
        Path | None, flag("--data-dir", "Default: ~/.local/share/tensoryard.")
    ] = None,
    socket: Annotated[
        Path | None, flag("--socket", "Where workloads attach.", envvar="TENSORYARD_AGENT_SOCKET")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run all three services on this machine until Ctrl-C."""
    from tensoryard.client.process import ServerProcess
    from tensoryard.link import protocol

    socket = (socket or protocol.default_socket()).absolute()
    flags = {}
    for offset, name in enumerate(DEFAULT_PORTS):
        extras.require(name)
        listen, metrics = (Address("127.0.0.1", p and p + offset) for p in (port, metrics_port))
        listen.check_free("--port")
        metrics.check_free("--metrics-port")
        folder = (data_dir or default_data_root()) / name
        flags[name] = [f"--listen={listen}", f"--metrics={metrics}", f"--data-dir={folder}"]
    if socket.exists():
        Address(str(socket), None).check_free("--socket")
    flags["agent"].append(f"--socket={socket}")

    quiet = {"TENSORYARD_LOG_FORMAT": "text", "TENSORYARD_LOG_LEVEL": "warning"} | dict(os.environ)
    servers: list[ServerProcess] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        for name in flags:
            servers.append(ServerProcess(name, flags[name], environment=quiet))
        if all(server.wait_ready() for server in servers):
            _announce(servers, socket, as_json)
        while not (ended := [each.name for each in servers if each.process.poll() is not None]):
            time.sleep(0.1)
        raise Unavailable(Reason.UNREACHABLE, f"The {ended[0]} service stopped, so all have.")
    except KeyboardInterrupt:
        pass
    finally:
        _stop(servers)


def _announce(servers: list["ServerProcess"], socket: Path, as_json: bool) -> None:
    if as_json:
        found = {s.name: {"listen": s.address, "metrics": s.metrics_address} for s in servers}
        found["agent"]["socket"] = str(socket)
        print(json.dumps(found))
    else:
        rows = [(s.name, s.address, f"http://{s.metrics_address}/metrics") for s in servers]
        print_table(("Service", "Address", "Metrics"), rows)
        print(f"Workloads attach at {socket}. Ctrl-C stops all three.")
    sys.stdout.flush()


def _stop(servers: list["ServerProcess"]) -> None:
    """Lets the servers drain. A second Ctrl-C kills them."""

    def kill(*_: object) -> None:
        for server in servers:
            server.process.kill()

    for number in _STOP_SIGNALS:
        signal.signal(number, kill)
    for server in servers:
        server.process.terminate()
    for server in servers:
        server.stop()
