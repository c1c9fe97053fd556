"""Protos on a socket: each is a length of four bytes, and then the message."""

import contextlib
import socket
import struct
from typing import BinaryIO, TypeVar

from google.protobuf.message import DecodeError, Message

from tensoryard.sizes import MiB

M = TypeVar("M", bound=Message)

MAX_FRAME_BYTES = 4 * MiB

_LENGTH = struct.Struct(">I")


def encode(frame: Message) -> bytes:
    body = frame.SerializeToString()
    return _LENGTH.pack(len(body)) + body


def read(stream: BinaryIO, kind: type[M]) -> M:
    """The next frame. Raises ConnectionError when the peer has gone or is talking nonsense."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise ConnectionError("the connection closed")
    (length,) = _LENGTH.unpack(header)
    if length > MAX_FRAME_BYTES:
        raise ConnectionError(f"a frame of {length} bytes is over the limit")
    body = stream.read(length)
    if len(body) < length:
        raise ConnectionError("the connection closed within a frame")
    try:
        return kind.FromString(body)
    except DecodeError:
        raise ConnectionError("a frame is not valid protobuf") from None


def hang_up(connection: socket.socket) -> None:
    """Ends the connection, and so wakes any thread that is reading from it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
