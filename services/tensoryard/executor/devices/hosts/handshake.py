"""How two hosts prove to each other that they hold the slice's secret, without sending it."""

import hmac
import importlib.metadata
import secrets
from pathlib import Path

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.executor.devices.hosts.link import Link
from tensoryard.store import atomic

MIN_SECRET_BYTES = 16

_NONCE_BYTES = 32
_REMEDY = "Copy host 0's --slice-secret-file to each host, and keep it private."


def make_secret(path: Path) -> None:
    """On host 0, writes a new secret that only this user can read, unless there is one."""
    try:
        if not path.exists():
            atomic.make_folder(path.parent)
            atomic.write(path, secrets.token_hex(32).encode(), scratch=path.parent)
    except OSError as error:
        raise _refusal(
            f"Cannot write the slice's secret to {path}: {error.strerror}. "
            "Choose another --slice-secret-file."
        ) from None
    _read_secret(path)


def admit(peer: Link, hosts: int, secret_file: Path) -> int:
    """On host 0, returns the index of the host that has dialled. Raises unless it may join."""
    hello, nonce = peer.read_frame().hello, secrets.token_bytes(_NONCE_BYTES)
    cause = "it is an older version, which cannot prove the slice's secret"
    if hello.nonce:
        peer.send(SliceFrame(nonce=nonce))
        theirs, ours = _proofs(secret_file, hello, nonce)
        proven = hmac.compare_digest(peer.read_frame().proof, theirs)
        cause = _objection(hello, hosts) if proven else f"its secret is not host 0's. {_REMEDY}"
    if cause:
        peer.send(SliceFrame(done=cause))
        raise ConnectionError(cause)
    peer.send(SliceFrame(proof=ours))
    peer.start_heartbeats()
    return hello.host


def introduce(leader: Link, index: int, hosts: int, secret_file: Path) -> None:
    """On another host, joins host 0. Raises OSError if it is worth dialling again."""
    hello = SliceFrame.Hello(host=index, hosts=hosts, versions=_versions())
    hello.nonce = secrets.token_bytes(_NONCE_BYTES)
    leader.send(SliceFrame(hello=hello))
    ours, theirs = _proofs(secret_file, hello, _answer(leader).nonce)
    leader.send(SliceFrame(proof=ours))
    if not hmac.compare_digest(_answer(leader).proof, theirs):
        raise _refusal(
            "What listens on the port after --coordinator does not hold the slice's secret, and "
            "so is not host 0. Check the address, and that host 0 has this version."
        )
    leader.start_heartbeats()


def _answer(leader: Link) -> SliceFrame:
    frame = leader.read_frame()
    if frame.done:
        raise _refusal(f"This host cannot join the slice: {frame.done[:500].rstrip('.')}.")
    return frame


def _proofs(secret_file: Path, hello: SliceFrame.Hello, nonce: bytes) -> tuple[bytes, bytes]:
    """The joining host's and host 0's. They differ, so that neither can be echoed as the other."""
    secret = _read_secret(secret_file)
    said = hello.host, hello.hosts, hello.versions, hello.nonce, nonce
    follower, leader = (
        hmac.digest(secret, repr((role, *said)).encode(), "sha256")
        for role in ("follower", "leader")
    )
    return follower, leader


def _read_secret(path: Path) -> bytes:
    try:
        secret = path.read_bytes().strip()
    except OSError as error:
        raise _refusal(
            f"Cannot read the slice's secret from {path}: {error.strerror}. {_REMEDY}"
        ) from None
    if len(secret) < MIN_SECRET_BYTES:
        raise _refusal(
            f"The slice's secret in {path} has fewer than {MIN_SECRET_BYTES} characters. "
            "Write a longer one, as from `openssl rand -hex 32`."
        )
    return secret


def _objection(hello: SliceFrame.Hello, hosts: int) -> str:
    if hello.hosts != hosts or not 0 < hello.host < hosts:
        return (
            f"it has --hosts {hello.hosts} and --host-index {hello.host}, and host 0 has "
            f"--hosts {hosts}"
        )
    if hello.versions != _versions():
        return f"it runs {hello.versions[:100]}, and host 0 runs {_versions()}"
    return ""


def _versions() -> str:
    names = ("tensoryard", "jax", "jaxlib")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def _refusal(message: str) -> FailedPrecondition:
    return FailedPrecondition(Reason.BAD_CONFIGURATION, message)
