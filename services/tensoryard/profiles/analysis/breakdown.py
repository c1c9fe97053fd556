"""Divides stretches of time into compute, communication, copies and the kinds of idleness."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.profiles.analysis.events import MAX_SPAN_NS, Codes, Events, Role
from tensoryard.profiles.analysis.intervals import Intervals, Times

# The columns of a table of parts, in nanoseconds.
PARTS = tuple(field.name for field in pb.Breakdown.DESCRIPTOR.fields)
DURATION, COMMUNICATION = PARTS.index("duration_us"), PARTS.index("communication_us")
Parts = NDArray[np.float64]

# A longer gap is more than the cost of launching a kernel from Python.
_LAUNCH_GAP_NS = 1_000_000
# A device with less of the busiest one's work than this only holds a context.
_MINOR_DEVICE = 0.05


def as_message(parts: Parts) -> pb.Breakdown:
    microseconds = (round(value) / 1000 for value in parts.tolist())
    return pb.Breakdown(**dict(zip(PARTS, microseconds, strict=True)))


class Activity:
    """Divides one file's time for the summary: its devices' work, or the host's if they idle."""

    def __init__(self, events: Events) -> None:
        self._events = events
        counted = events.timed & (events.role != Role.NONE)
        self._input = self._cover(np.flatnonzero(counted & (events.role == Role.INPUT)))
        rows = np.flatnonzero(counted & events.on_device)
        self.host_only = not len(rows)
        self._workers = [np.flatnonzero(counted)] if self.host_only else self._by_device(rows)

    def extent(self) -> tuple[Times, Times]:
        """The one window from the first work to the last."""
        rows = np.concatenate(self._workers)
        start = self._events.start[rows] if len(rows) else np.zeros(1, np.int64)
        end = start + self._events.duration[rows] if len(rows) else start
        return start.min(keepdims=True), end.max(keepdims=True)

    def divide(self, start: Times, end: Times) -> Parts:
        """A row of `PARTS` for each window: the mean over the devices."""
        tables = [self._divide(rows, start, end) for rows in self._workers]
        mean: Parts = np.mean([[table[part] for part in PARTS] for table in tables], axis=0).T
        return mean

    def _by_device(self, rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        codes = Codes[str | None]()
        tracks = np.array([codes[track.device] for track in self._events.labels.tracks])
        device = tracks[self._events.track[rows]]
        work = np.bincount(device, self._events.duration[rows] + 1)
        return [rows[device == each] for each in np.flatnonzero(work >= _MINOR_DEVICE * work.max())]

    def _divide(self, rows: NDArray[np.intp], start: Times, end: Times) -> dict[str, Any]:
        def time(intervals: Intervals) -> Times:
            return intervals.within(start, end)

        role = self._events.role[rows]
        compute, collectives, copies = (
            self._cover(rows[role == each])
            for each in (Role.COMPUTE, Role.COMMUNICATION, Role.COPY)
        )
        # On the host, the ops that a data loader runs are input and not compute.
        loading = self._input if self.host_only else self._cover(rows[:0])
        computing = time(compute | loading) - time(loading)
        working = time(compute | collectives | loading) - time(loading)
        busy = compute | collectives | copies
        occupied = time(busy | loading) - time(loading)
        short, long = self._late_launches(rows, busy)
        return {
            "duration_us": end - start,
            "compute_us": computing,
            "communication_us": working - computing,
            "copy_us": occupied - working,
            "idle_us": end - start - occupied,
            "input_wait_us": time(busy | self._input) - occupied,
            "launch_wait_us": time(short | self._input) - time(self._input),
            "host_wait_us": time(long | self._input) - time(self._input),
            "overlap_us": time(collectives | loading) - time(loading) - (working - computing),
        }

    def _late_launches(
        self, rows: NDArray[np.intp], busy: Intervals
    ) -> tuple[Intervals, Intervals]:
        """The short and the long gaps in `busy` that began before their next work was queued."""
        events = self._events
        start = np.append(-2 * MAX_SPAN_NS, busy.end)
        end = np.append(busy.start, 4 * MAX_SPAN_NS)
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        call = events.launch[rows[np.searchsorted(events.start[rows], busy.start)]]
        late = (call >= 0) & (events.start[call] + events.duration[call] > start[:-1])
        # After the last kernel, the host is to blame if the trace shows launches at all.
        late = np.append(late, (call >= 0).any()) | self.host_only
        brief = (end - start < _LAUNCH_GAP_NS) & (not self.host_only)
        short, long = late & brief, late & ~brief
        return Intervals(start[short], end[short]), Intervals(start[long], end[long])

    def _cover(self, rows: NDArray[np.intp]) -> Intervals:
        start = self._events.start[rows]
        return Intervals.merge(start, start + self._events.duration[rows])
