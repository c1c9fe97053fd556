"""Brings the hosts of a slice together, first over our link and then in `jax.distributed`."""

import atexit
import logging
import math
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import Error
from tensoryard.executor.devices.hosts import handshake
from tensoryard.executor.devices.hosts.follower import Follower
from tensoryard.executor.devices.hosts.leader import Followers
from tensoryard.executor.devices.hosts.link import Link
from tensoryard.link import frames
from tensoryard.rpc.address import Address

FindDevices = Callable[[], Sequence[Any]]

_log = logging.getLogger(__name__)

# JAX aborts every host when it misses one. The link notices first, and host 0 stays to say so.
_NEVER_SECONDS = 365 * 86400
_JAX_JOIN_SECONDS = 60  # All hosts are running by then, so more means that its port is blocked.
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Place:
    """This host's place in its slice.

    Attributes:
        patience: How many seconds of silence lose a host.
        run_seconds: How long a run may take before it counts as hung.
    """

    hosts: int
    index: int
    coordinator: Address
    secret_file: Path
    patience: float
    run_seconds: float

    @property
    def link(self) -> Address:
        return replace(self.coordinator, port=(self.coordinator.port or 0) + 1)


def lead(place: Place, find_devices: FindDevices) -> Followers:
    """On host 0, waits until all hosts have joined and started their devices."""
    with _joining(place):
        followers = Followers(_accept(place), place.patience, place.run_seconds)
        followers.wait_ready(_start_jax(place, find_devices))
    return followers


def follow(place: Place, find_devices: FindDevices) -> Follower:
    """On another host, waits until all hosts have joined, and starts this one's devices."""
    with _joining(place):
        follower = Follower(_dial(place), place.index)
        try:
            follower.report_ready(_start_jax(place, find_devices))
        except Exception as error:
            follower.report_failure(error)
            raise
    return follower


def _start_jax(place: Place, find_devices: FindDevices) -> Sequence[Any]:
    """This blocks if another host fails, so the links must be watched meanwhile."""
    # After an error, JAX's exit handler would wait minutes for the other hosts. This runs first.
    atexit.register(os._exit, 1)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.distributed.initialize(
        str(place.coordinator),
        place.hosts,
        place.index,
        cluster_detection_method="deactivate",  # It would ask a cloud's metadata address.
        initialization_timeout=max(math.ceil(place.patience), _JAX_JOIN_SECONDS),
        heartbeat_timeout_seconds=_NEVER_SECONDS,
        coordinator_bind_address=str(_listening(place.coordinator)),
    )
    return find_devices()


def _accept(place: Place) -> dict[int, Link]:
    address = _listening(place.link)
    for port in (_listening(place.coordinator), address):
        port.check_free("--coordinator")
    handshake.make_secret(place.secret_file)
    admitted = queue.SimpleQueue[tuple[int, Link]]()

    def admit(connection: socket.socket, origin: str) -> None:
        try:
            peer = Link(connection, place.patience)
            admitted.put((handshake.admit(peer, place.hosts, place.secret_file), peer))
        except (OSError, Error) as error:
            _log.warning("host refused", extra={"peer": origin, "cause": str(error)})
            frames.hang_up(connection)

    links: dict[int, Link] = {}
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    both = address.host == "::"
    with socket.create_server(
        (address.host, address.port), family=family, dualstack_ipv6=both
    ) as server:
        server.settimeout(_RETRY_SECONDS)
        while len(links) < place.hosts - 1:
            with suppress(TimeoutError):  # A thread for each, so that a silent one delays no host.
                connection, origin = server.accept()
                threading.Thread(target=admit, args=[connection, origin[0]], daemon=True).start()
            while not admitted.empty():
                host, peer = admitted.get()
                if restarted := links.get(host):
                    restarted.close()
                links[host] = peer
    for peer in links.values():
        with suppress(OSError):  # `Followers` reports it.
            peer.send(SliceFrame(done=""))
    return links


def _dial(place: Place) -> Link:
    while True:
        try:
            connection = socket.create_connection((place.link.host, place.link.port or 0), 5)
            leader = Link(connection, place.patience)
            handshake.introduce(leader, place.index, place.hosts, place.secret_file)
            leader.receive()  # All have joined.
        except OSError:  # Host 0 has yet to start, or is restarting.
            time.sleep(_RETRY_SECONDS)
        else:
            return leader


def _listening(address: Address) -> Address:
    """Host 0's own name may not resolve yet, so unless it is loopback, any interface will do."""
    if address.is_local:
        return address
    return replace(address, host="::" if socket.has_dualstack_ipv6() else "0.0.0.0")


@contextmanager
def _joining(place: Place) -> Iterator[None]:
    """Lets a signal stop the host: the shell's handlers only note one, and this wait has no end."""
    _log.info("waiting for the slice", extra={"hosts": place.hosts, "index": place.index})
    before = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
