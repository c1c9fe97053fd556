"""The connection between host 0 and another host, and what both do alike."""

import logging
import math
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import first_line
from tensoryard.executor.devices import arrays, layout
from tensoryard.link import frames
from tensoryard.rpc import chunks

Region = tuple[tuple[int, int], ...]

OUT_OF_MEMORY = "RESOURCE_EXHAUSTED"  # XLA's word, by which host 0 knows the failure
_SKIPPED_AT_ONCE = 2**16

_log = logging.getLogger(__name__)


class Link:
    """Frames to and from another host, which is lost after `patience` seconds of silence."""

    def __init__(self, connection: socket.socket, patience: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(patience)
        self._socket, self._stream = connection, connection.makefile("rb")
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._patience = patience

    def start_heartbeats(self) -> None:
        threading.Thread(target=self._beat, args=[self._patience / 10], daemon=True).start()

    def send(self, frame: SliceFrame, payload: Sequence[bytes | memoryview] = ()) -> None:
        frame.payload_bytes = sum(map(len, payload))
        with self._sending:
            self._socket.sendall(frames.encode(frame))
            for part in payload:
                # The timeout is for one whole `sendall`.
                for start in range(0, len(part), chunks.CHUNK_BYTES):
                    self._socket.sendall(memoryview(part)[start : start + chunks.CHUNK_BYTES])

    def read_frame(self) -> SliceFrame:
        """The next frame, and no payload: all that is taken from a peer before it is trusted."""
        return frames.read(self._stream, SliceFrame)

    def receive(self) -> tuple[SliceFrame, memoryview | None]:
        """The next frame that is no heartbeat, and its payload, unless there is no memory for it.

        Raises OSError when the peer is lost.
        """
        while not (frame := self.read_frame()).WhichOneof("body"):
            pass
        try:
            payload = arrays.host_buffer(frame.payload_bytes)
        except MemoryError:
            for left in range(frame.payload_bytes, 0, -_SKIPPED_AT_ONCE):
                self._read_into(memoryview(bytearray(min(left, _SKIPPED_AT_ONCE))))
            return frame, None
        self._read_into(payload)
        return frame, payload

    def close(self) -> None:
        self._closed.set()
        frames.hang_up(self._socket)

    def _read_into(self, memory: memoryview) -> None:
        if memory and self._stream.readinto(memory) != len(memory):
            raise ConnectionError("the connection closed")

    def _beat(self, seconds: float) -> None:
        with suppress(OSError):  # `receive` reports it.
            while not self._closed.wait(seconds):
                self.send(SliceFrame())


def exit_host(cause: str) -> NoReturn:
    """JAX can neither leave a slice nor join another, so whatever started this must again."""
    _log.error("slice ended", extra={"cause": cause})
    os._exit(1)


def cause_of(error: BaseException) -> str:
    kind = OUT_OF_MEMORY if isinstance(error, MemoryError) else type(error).__name__
    return f"{kind}: {first_line(error)}"


def readiness(devices: Sequence[Any]) -> SliceFrame.Ready:
    """What this host tells host 0 about the slice's `devices`."""
    first, counts = devices[0], Counter(device.process_index for device in devices)
    return SliceFrame.Ready(
        process=first.client.process_index(),
        devices=f"{' + '.join(map(str, counts.values()))} of {first.device_kind}",
    )


def check_startable(devices: Sequence[Any], arguments: Iterable[Any], scratch_bytes: int) -> None:
    """Raises if a run would fail to start on this host, and leave the others waiting for it."""
    if any(array.is_deleted() for array in arguments):
        raise RuntimeError("an argument went to a run that failed")
    own = [device for device in devices if device.process_index == device.client.process_index()]
    if own[0].platform == "cpu":
        np.empty(scratch_bytes * len(own), np.uint8)  # It is never touched, so it costs nothing.
    for stats in (device.memory_stats() or {} for device in own):
        limit = stats.get("bytes_limit")
        if limit and stats["bytes_in_use"] + scratch_bytes > limit:
            raise MemoryError(f"a device lacks {scratch_bytes} free bytes")


def describe(sharding: Any) -> SliceFrame.Split:
    axes = [",".join(x) if isinstance(x, tuple) else x or "" for x in sharding.spec]
    return SliceFrame.Split(mesh=sharding.mesh.axis_sizes, axes=axes)


def sharding_of(split: SliceFrame.Split, mesh_of: Callable[[tuple[int, ...]], Any]) -> Any:
    axes = [tuple(names.split(",")) if names else None for names in split.axes]
    return NamedSharding(mesh_of(tuple(split.mesh)), PartitionSpec(*axes))


def export(function: Callable[..., Any], arguments: Sequence[Any], platform: str) -> bytes:
    """A function of flat arrays as StableHLO, with its shardings and its kernels."""
    # JAX would let through only the kernels that its later versions keep. All hosts run this one.
    any_kernel = jax.export.DisabledSafetyCheck.custom_call("ALL")
    target = "cuda" if platform == "gpu" else platform
    trace = jax.export.export(jax.jit(function), platforms=[target], disabled_checks=[any_kernel])
    return bytes(trace(*arguments).serialize())


def compile_exported(
    data: bytes | memoryview, takes: Sequence[Any], gives: Sequence[Any], donated: Iterable[int]
) -> Any:
    exported = jax.export.deserialize(bytearray(data))
    arguments = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        for x, sharding in zip(exported.in_avals, takes, strict=True)
    ]
    jitted = jax.jit(exported.call, out_shardings=tuple(gives), donate_argnums=tuple(donated))
    return jitted.lower(*arguments).compile(layout.COMPILER_OPTIONS)


def region(index: Sequence[slice], shape: Sequence[int]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def regions(sharding: Any, shape: Sequence[int], host: int) -> list[Region]:
    """The distinct parts of an array that a host holds."""
    held = sharding.devices_indices_map(tuple(shape)).items()
    return sorted({region(index, shape) for device, index in held if device.process_index == host})


def unpack(payload: memoryview, parts: Iterable[Region], dtype: Any) -> dict[Region, layout.Host]:
    found, offset = {}, 0
    for part in parts:
        shape = [stop - start for start, stop in part]
        found[part] = np.frombuffer(payload, dtype, math.prod(shape), offset).reshape(shape)
        offset += found[part].nbytes
    return found


def slices(part: Region) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in part)
