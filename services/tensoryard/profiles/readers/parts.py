"""Cuts a large, plain JSON trace into smaller ones, and reads them on several cores.

A cut is only a guess at where an event ends. A wrong one makes the part before it look cut off,
and the caller then reads the file whole.
"""

import itertools
import json
import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, TypeVar

from tensoryard import tracefiles
from tensoryard.profiles import limits
from tensoryard.profiles.readers.pieces import ARRAY_START, BETWEEN_EVENTS
from tensoryard.sizes import KiB, MiB

T = TypeVar("T")
Text = Iterator[bytes]

# Longer than what may precede or follow the events, so that every cut falls among them.
_MIN_PART_BYTES = limits.MAX_JSON_VALUE_BYTES + 2 * MiB
_CORES = min(os.cpu_count() or 1, 4)
_PIECE_BYTES = 256 * KiB


def split(path: Path) -> list[Text]:
    """Documents that have the file's head and a share of its events. None if it is not worth it."""
    size = path.stat().st_size
    if (count := min(_CORES, size // _MIN_PART_BYTES)) < 2:
        return []
    with path.open("rb") as file:
        start = file.read(MiB)
        is_plain = not start.startswith(tracefiles.GZIP_MAGIC)
        found = ARRAY_START.search(start)
        if not (found and is_plain and json.detect_encoding(start).startswith("utf-8")):
            return []
        starts, ends = [found.end()], []
        for number in range(1, count):
            offset = file.seek(number * size // count)
            if not (cut := BETWEEN_EVENTS.search(file.read(MiB))):
                return []
            ends.append(offset + cut.start() + 1)
            starts.append(offset + cut.end() - 1)
    head = start[: found.end()]
    tails = [b"]}" if b"{" in head else b"]"] * len(ends) + [b""]
    return [
        itertools.chain([head], _stretch(path, begin, end), [tail])
        for begin, end, tail in zip(starts, [*ends, size], tails, strict=True)
    ]


def read_all(read: Callable[[Text], T], parts: Sequence[Text]) -> list[T] | None:
    """Reads the first part here and each other in a child. None if a child fails."""
    with ExitStack() as stack:
        pipes = [_fork(read, part, stack) for part in parts[1:]]
        first = read(parts[0])
        try:
            return [first, *map(pickle.load, pipes)]  # from our own children
        except (EOFError, pickle.UnpicklingError):
            return None


def _fork(read: Callable[[Text], T], part: Text, stack: ExitStack) -> BinaryIO:
    parent, (source, sink) = os.getpid(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(source)
            with os.fdopen(sink, "wb") as pipe:
                # A child must not outlast a worker that was killed.
                pickle.dump(read(itertools.takewhile(lambda _: os.getppid() == parent, part)), pipe)
        finally:
            os._exit(0)
    os.close(sink)
    stack.callback(os.waitpid, child, 0)
    stack.callback(os.kill, child, signal.SIGKILL)
    return stack.enter_context(os.fdopen(source, "rb"))


def _stretch(path: Path, start: int, end: int) -> Text:
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, end, _PIECE_BYTES):
            yield file.read(min(_PIECE_BYTES, end - offset))
