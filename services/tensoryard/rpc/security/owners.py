"""Which local user holds a TCP socket of this machine, as the kernel tells it.

Servers ask about their callers, and clients about a listener. An answer holds only for the moment,
since a port can pass to another user as soon as it is free.
"""

import atexit
import contextlib
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Endpoint = tuple[str, int]  # an IP address and a port

_ESTABLISHED, _LISTEN = 1, 10
_AF_NETLINK = getattr(socket, "AF_NETLINK", socket.AF_UNSPEC)
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_LOOPBACK_INTERFACE, _NO_COOKIE = 1, 2**64 - 1
# An nlmsghdr and an inet_diag_req_v2; an nlmsghdr's type and an inet_diag_msg's state, uid, inode.
_QUESTION = struct.Struct("=IHH8x BB2xI 2s2s16s16sIQ")
_ANSWER = struct.Struct("=4xH10x xB62xII")
_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))

_idle: list[socket.socket] = []  # netlink sockets, each used by one thread at a time


class Owner(NamedTuple):
    """A socket's user, and the inode that tells the socket from a later one at the same address."""

    uid: int
    inode: int


def is_trusted(uid: int) -> bool:
    """Whether `uid` is this process's user, or root."""
    return uid == 0 or (uid == os.geteuid() and uid != _uid_of_strangers())


def peer_uid(peer: Endpoint, local: Endpoint) -> int | None:
    """The user at the `peer` end of a connection to `local`.

    None if that end is on another machine or has closed, or if this system does not tell.
    """
    try:
        owner = _find(peer, local, _ESTABLISHED)
    except OSError:
        return None
    return owner.uid if owner else None


def listener(address: Endpoint) -> Owner | None:
    """Who would get a connection to `address`. Raises OSError if this system does not tell."""
    return _find(address, (address[0], 0), _LISTEN)


def watch(address: Endpoint, owner: Owner) -> Callable[[], bool]:
    """A quick test that `owner` is still the `listener`. It may say no when it is."""
    question = _question(address, (address[0], 0))

    def unchanged() -> bool:
        try:
            return _ask_netlink(question) == (_SOCK_DIAG_BY_FAMILY, _LISTEN, *owner)
        except OSError:
            return False

    return unchanged


def _find(near: Endpoint, far: Endpoint, state: int) -> Owner | None:
    found = None
    with contextlib.suppress(OSError):
        kind, found_state, uid, inode = _ask_netlink(_question(near, far))
        found = (found_state, Owner(uid, inode)) if kind == _SOCK_DIAG_BY_FAMILY else None
    # gVisor has only the tables, and so has a kernel without tcp_diag.
    found = found or _search_tables(near, far)
    # A socket that its process has closed lingers with no inode, and is reported as root's.
    return found[1] if found and found[0] == state and found[1].inode else None


def _ask_netlink(question: bytes) -> tuple[int, ...]:
    """The fields of `_ANSWER`, from one lookup in the kernel's hash table."""
    try:
        netlink = _idle.pop()
    except IndexError:
        netlink = socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
    netlink.send(question)
    answer = netlink.recv(_ANSWER.size)
    _idle.append(netlink)  # Not after an interrupt, which would leave its answer unread.
    return _ANSWER.unpack(answer.ljust(_ANSWER.size))


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_idle)  # or the child would take our answers


@functools.lru_cache(1024)
def _question(near: Endpoint, far: Endpoint) -> bytes:
    hosts = _packed(near[0]), _packed(far[0])
    family = socket.AF_INET if len(hosts[0]) == 4 else socket.AF_INET6
    header = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    ports = near[1].to_bytes(2), far[1].to_bytes(2)
    any_state = 2**32 - 1
    return _QUESTION.pack(
        *header,
        family,
        socket.IPPROTO_TCP,
        any_state,
        *ports,
        *hosts,
        _LOOPBACK_INTERFACE,
        _NO_COOKIE,
    )


def _search_tables(near: Endpoint, far: Endpoint) -> tuple[int, Owner] | None:
    """As netlink would answer: the connection, or else the listener that fits most closely."""
    sockets = {}
    port = f":{near[1]:04X} "
    for table in (_TABLES[0], *filter(Path.exists, _TABLES[1:])):
        for row in (line.split() for line in table.read_text().splitlines() if port in line):
            state, owner = int(row[3], 16), Owner(int(row[7]), int(row[9]))
            sockets[_parse(row[1]), None if state == _LISTEN else _parse(row[2])] = state, owner
    host = _packed(near[0])
    keys = [((host, near[1]), (_packed(far[0]), far[1]))]
    listeners = [((bound, near[1]), None) for bound in (host, bytes(len(host)), bytes(16))]
    return next((sockets[key] for key in (*keys, *listeners) if key in sockets), None)


def _parse(text: str) -> tuple[bytes, int]:
    host, port = text.split(":")
    words = struct.unpack(f">{len(host) // 8}I", bytes.fromhex(host))
    return _packed(struct.pack(f"={len(words)}I", *words)), int(port, 16)


def _packed(host: str | bytes) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed


@functools.cache
def _uid_of_strangers() -> int | None:
    """Within a user namespace, every user from outside it appears under this one id."""
    try:
        if Path("/proc/self/uid_map").read_text().split()[2:] == [str(2**32 - 1)]:
            return None
        return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except OSError:
        return None
