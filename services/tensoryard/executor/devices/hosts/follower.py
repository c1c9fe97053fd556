"""The side of every host but the first: it does on its devices what host 0 tells it to."""

import functools
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from tensoryard.api.executor.v1.slice_pb2 import SliceFrame
from tensoryard.errors import FailedPrecondition, Reason, first_line
from tensoryard.executor import metrics
from tensoryard.executor.devices import arrays, layout
from tensoryard.executor.devices.hosts import link

_log = logging.getLogger(__name__)


class Follower:
    """Obeys host 0. It is also this host's servicer, which sends every caller there."""

    def __init__(self, leader: link.Link, index: int) -> None:
        self._leader, self._index = leader, index
        self._devices: Sequence[Any] = ()
        self._mesh_of = functools.cache(lambda sizes: layout.arrange(self._devices, sizes))
        self._held: dict[int, Any] = {}
        self._leaving, self._left = False, threading.Event()
        # Host 0 waits for each reply before it uses a result, so only `forget` needs an order.
        self._in_order = ThreadPoolExecutor(1, thread_name_prefix="transfer")
        self._pools = {
            "run": ThreadPoolExecutor(1, thread_name_prefix="run"),
            "compile": ThreadPoolExecutor(2, thread_name_prefix="compile"),
        }
        metrics.RESIDENT_WEIGHT_BYTES.set_function(self._held_bytes)
        threading.Thread(target=self._listen, name="slice", daemon=True).start()

    def __getattr__(self, rpc: str) -> Any:
        def refuse(*_: object) -> NoReturn:
            raise FailedPrecondition(
                Reason.BAD_CONFIGURATION,
                f"This is host {self._index} of a slice. Connect to host 0.",
            )

        return refuse

    def report_ready(self, devices: Sequence[Any]) -> None:
        self._devices = devices
        self._send(SliceFrame(ready=link.readiness(devices)))

    def report_failure(self, error: Exception) -> None:
        """Tells host 0 why this host cannot start."""
        self._leaving = True
        self._send(SliceFrame(ready=SliceFrame.Ready(failure=first_line(error) or repr(error))))

    def close(self) -> None:
        """Stays until host 0 has saved the trainers that this host has a part of."""
        self._leaving = True
        self._send(SliceFrame(leaving=True))
        self._left.wait()

    def _send(self, frame: SliceFrame, payload: Sequence[memoryview] = ()) -> None:
        with suppress(OSError):  # `_listen` reports it.
            self._leader.send(frame, payload)

    def _listen(self) -> None:
        try:
            while True:
                frame, payload = self._leader.receive()
                self._in_order.submit(self._drop, frame.forget)
                pool = self._pools.get(frame.WhichOneof("body") or "", self._in_order)
                pool.submit(self._answer, frame, payload)
                del payload
        except Exception as error:
            if not self._leaving:
                link.exit_host(f"host 0 is gone ({error})")
            self._left.set()

    def _drop(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)

    def _answer(self, frame: SliceFrame, payload: memoryview | None) -> None:
        reply = SliceFrame(number=frame.number, done="")
        data: list[memoryview] = []
        try:
            if payload is None:
                raise MemoryError(f"no room to receive {frame.payload_bytes} bytes")
            data = self._obey(frame, payload)
        except Exception as error:  # Host 0 decides what comes of it.
            _log.exception("command failed")
            reply.done = link.cause_of(error)
        self._send(reply, data)

    def _obey(self, frame: SliceFrame, payload: memoryview) -> list[memoryview]:
        match frame.WhichOneof("body"):
            case "compile":
                order = frame.compile
                takes, gives = (
                    [link.sharding_of(split, self._mesh_of) for split in splits]
                    for splits in (order.arguments, order.results)
                )
                self._held[order.id] = link.compile_exported(payload, takes, gives, order.donated)
            case "put":
                shape = tuple(frame.put.shape)
                sharding = link.sharding_of(frame.put.split, self._mesh_of)
                parts = link.regions(sharding, shape, self._devices[0].client.process_index())
                shards = link.unpack(payload, parts, jnp.dtype(frame.put.dtype))
                self._held[frame.put.id] = jax.make_array_from_callback(
                    shape, sharding, lambda index: shards[link.region(index or (), shape)]
                )
            case "prepare":
                arguments = (self._held[number] for number in frame.prepare.arguments)
                link.check_startable(self._devices, arguments, frame.prepare.scratch_bytes)
            case "run":
                results = self._held[frame.run.executable](
                    *(self._held[number] for number in frame.run.arguments)
                )
                self._held.update(zip(frame.run.results, results, strict=True))
                jax.block_until_ready(results)
            case "fetch":
                array = self._held[frame.fetch]
                held = {link.region(s.index, array.shape): s.data for s in array.addressable_shards}
                return [arrays.to_bytes(layout.to_host(held[part])) for part in sorted(held)]
        return []

    def _held_bytes(self) -> int:
        held = [x for x in list(self._held.values()) if isinstance(x, jax.Array)]
        return sum(layout.shard_bytes(array) for array in held if not array.is_deleted())
