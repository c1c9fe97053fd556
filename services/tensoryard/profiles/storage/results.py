"""What jobs made, and copies of a bucket's files, on local disk. Any of it can be made again."""

import contextlib
import importlib.metadata
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import msgspec
from blake3 import blake3

from tensoryard.errors import ResourceExhausted
from tensoryard.profiles.jobs.job import Header
from tensoryard.profiles.storage.catalog import Manifest
from tensoryard.rpc.chunks import CHUNK_BYTES
from tensoryard.store import atomic
from tensoryard.store.cache import DiskCache
from tensoryard.store.directory import DataDirectory

# Raise this when a change to the readers alters what they give for the same trace.
_READERS_REVISION = 3
_ENGINE = (_READERS_REVISION, *map(importlib.metadata.version, ("tensoryard", "xprof")))


class Result:
    """A job's result file. Several callers may read it at once, even after it is deleted."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.header = msgspec.json.decode(file.readline(), type=Header)
            self._start, self._descriptor = file.tell(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def pieces(self) -> Iterator[bytes]:
        offset = self._start
        while piece := os.pread(self._descriptor, CHUNK_BYTES, offset):
            offset += len(piece)
            yield piece

    def read(self) -> bytes:
        return b"".join(self.pieces())


class Results:
    """`Converter`'s cache of files by trace and key. The least recently used go first."""

    def __init__(self, directory: DataDirectory, capacity_bytes: int) -> None:
        self._root = directory.root / "principals"
        self._cache = DiskCache(directory, capacity_bytes, capacity_bytes)

    def open(self, trace: Manifest, key: str) -> Result | None:
        with contextlib.suppress(FileNotFoundError):
            if self._cache.touch(path := self._path(trace, key)):
                return Result(path)
        return None

    def lend(self, trace: Manifest, targets: dict[str, Path]) -> bool:
        """Links every key's file to its target, or else none."""
        try:
            for key, target in targets.items():
                self._cache.touch(path := self._path(trace, key))
                target.hardlink_to(path)
        except OSError:
            for target in targets.values():
                target.unlink(missing_ok=True)
            return False
        return True

    def keep(self, trace: Manifest, key: str, source: Path) -> None:
        """Adds a finished file, if there is room for it. `source` stays where it is."""
        path, twin = self._path(trace, key), source.with_name(f"{source.name}.kept")
        with contextlib.suppress(ResourceExhausted, OSError):
            if self._cache.claim(path, source.stat().st_size, time.monotonic()):
                try:
                    twin.hardlink_to(source)
                    atomic.publish(twin, path)
                finally:
                    self._cache.settle(path)

    def traces(self) -> set[tuple[str, str]]:
        """The owner and id of each trace that has something here."""
        return {(folder.parent.name, folder.name) for folder in self._root.glob("*/*")}

    def forget(self, owner: str, trace_id: str) -> None:
        folder = self._root / owner / trace_id
        with contextlib.suppress(OSError):  # A job may be adding to it. The next sweep will see.
            for path in folder.iterdir():
                self._cache.remove(path)
            folder.rmdir()

    def _path(self, trace: Manifest, key: str) -> Path:
        # A trace that was deleted and uploaded again may have other names, or another order.
        name = blake3(msgspec.json.encode((_ENGINE, trace.create_time_ns, key))).hexdigest()
        return self._root / trace.owner / trace.trace_id / name
