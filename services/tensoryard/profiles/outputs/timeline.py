"""Writes the events and memory curves that a report draws, at a size that a browser can hold.

Past the budget the longest events stay. Runs of the rest become blocks that say how many they
stand for, so that a busy device never looks idle.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensoryard.profiles.analysis import nesting
from tensoryard.profiles.analysis.events import Codes, Events, Kind, Role
from tensoryard.profiles.outputs.window import Window

_MAX_EVENTS = 100_000
_MAX_FILES = 16
_MAX_BLOCKS = 30_000
_MEMORY_BUCKETS = 1000
_MAX_NAME_LENGTH = 500
_STYLES = [*(kind.name.lower() for kind in Kind), "communication", "input"]


def encode(
    files: Iterable[tuple[str, Events, int]], count: int, window: Window
) -> tuple[bytes, list[str]]:
    """The JSON, and what it leaves out."""
    names, tracks, curves = Codes[str](), [], []
    shown, total = 0, 0
    share = 1 / min(count, _MAX_FILES)
    for _, (name, events, shift) in zip(range(_MAX_FILES), files, strict=False):
        prefix = f"{name}: " if count > 1 else ""
        chosen = window.rows(events, shift)
        kept = _longest(events, chosen, int(_MAX_EVENTS * share))
        shown, total = shown + int(kept.sum()), total + int(chosen.sum())
        tracks += _tracks(prefix, events, shift, chosen, kept, int(_MAX_BLOCKS * share), names)
        for index, allocator in enumerate(events.labels.allocators):
            time, used = _thin(*window.memory(events, shift, index))
            if any(used):
                title = prefix + allocator.name
                curves.append(
                    {"name": title, "on_host": allocator.on_host, "time": time, "bytes": used}
                )
    omissions = []
    if shown < total:
        omissions.append(
            f"The timeline shows the {shown:,} longest of {total:,} events, and the rest as pale "
            "blocks. Give a start and an end to see all of a shorter stretch."
        )
    if count > _MAX_FILES:
        omissions.append(
            f"The timeline shows the first {_MAX_FILES} of {count} files. Give a file index for "
            "another."
        )
    document = {
        "window": [window.start_ns, window.end_ns],
        "names": [_shorten(name) for name in names],
        "styles": _STYLES,
        "tracks": tracks,
        "memory": sorted(curves, key=lambda curve: bool(curve["on_host"])),
    }
    return msgspec.json.encode(document), omissions


def _shorten(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."


def _longest(events: Events, chosen: NDArray[np.bool_], budget: int) -> NDArray[np.bool_]:
    rows = np.flatnonzero(chosen)
    if len(rows) <= budget:
        return chosen
    # A kernel matters more than a host event of its length.
    weight = events.duration[rows] * np.where(events.on_device[rows], 4, 1)
    kept = np.zeros_like(chosen)
    kept[rows[np.argpartition(weight, -budget)[-budget:]]] = True
    return kept


def _tracks(
    prefix: str,
    events: Events,
    shift: int,
    chosen: NDArray[np.bool_],
    kept: NDArray[np.bool_],
    block_budget: int,
    names: Codes[str],
) -> list[dict[str, Any]]:
    labels, depth = events.labels, nesting.depths(events.parent)
    style = events.kind.copy()
    style[events.role == Role.COPY] = Kind.COPY
    style[events.role == Role.COMMUNICATION] = _STYLES.index("communication")
    style[events.role == Role.INPUT] = _STYLES.index("input")
    # What lies inside a block needs none of its own.
    blocked = chosen & ~kept & ((events.parent < 0) | kept[events.parent])
    blocks = _blocks(events, np.flatnonzero(blocked), depth, shift, block_budget)

    def named(codes: NDArray[np.int32]) -> list[int]:
        return [names[labels.names[code]] if code >= 0 else -1 for code in codes.tolist()]

    tracks = []
    for number, track in enumerate(labels.tracks):
        every = events.rows_of(number)
        if not chosen[every].any():
            continue
        rows = every[kept[every]]
        tracks.append(
            {
                "process": prefix + track.process,
                "name": track.name,
                "on_device": track.device is not None,
                "gaps": np.diff(events.start[rows] + shift, prepend=0).tolist(),
                "durations": events.duration[rows].tolist(),
                "depths": depth[rows].tolist(),
                "names": named(events.name[rows]),
                "styles": style[rows].tolist(),
                "ops": named(events.op[rows]) if track.device is not None else [],
                "blocks": blocks[blocks[:, 0] == number, 1:].tolist(),
            }
        )
    return sorted(tracks, key=lambda track: not track["on_device"])


def _blocks(
    events: Events, rows: NDArray[np.intp], depth: NDArray[np.int32], shift: int, budget: int
) -> NDArray[np.int64]:
    """Each block's track, start, duration, depth and count. The widest gaps of all stay open."""
    rows = rows[np.lexsort((depth[rows], events.track[rows]))]
    track, level, start = events.track[rows], depth[rows], events.start[rows] + shift
    end = start + events.duration[rows]
    opens = (np.diff(track, prepend=-1) != 0) | (np.diff(level, prepend=-1) != 0)
    gap = start - np.roll(end, 1)
    opens[np.argsort(-gap, kind="stable")[:budget]] = True
    first = np.flatnonzero(opens)
    length = np.maximum.reduceat(end, first) - start[first]
    count = np.diff(first, append=len(rows))
    return np.stack([track[first], start[first], length, level[first], count], axis=1)


def _thin(time: NDArray[np.int64], used: NDArray[np.int64]) -> tuple[list[int], list[int]]:
    """Keeps the lowest, highest and last point of each stretch, so that no peak is lost."""
    if len(time) > 3 * _MEMORY_BUCKETS:
        edges = np.searchsorted(time, np.linspace(time[0], time[-1], _MEMORY_BUCKETS + 1)[1:-1])
        kept = {
            int(point)
            for rows in np.split(np.arange(len(time)), edges)
            if len(rows)
            for point in (rows[used[rows].argmin()], rows[used[rows].argmax()], rows[-1])
        }
        time, used = time[sorted(kept)], used[sorted(kept)]
    return time.tolist(), used.tolist()
