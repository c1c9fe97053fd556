"""The summary of a trace, gathered one file at a time."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.profiles.analysis import losses, nesting, ranks, verdict
from tensoryard.profiles.analysis.breakdown import DURATION, Activity, as_message
from tensoryard.profiles.analysis.events import Events, Kind
from tensoryard.profiles.analysis.ranks import RankTimes, StepKey
from tensoryard.profiles.analysis.tally import Launches, Tally

_STEP_NUMBER = re.compile(r"\d+$")
_MAX_WARNINGS = 20
_OUTLASTS = 1.1


class Summarizer:
    """Builds a trace's `Summary` in a worker: `add` each file, `gather`, then `conclude`."""

    def __init__(self, is_pytorch: bool) -> None:
        self._is_pytorch = is_pytorch
        self._launches, self._ops = Launches(), Tally()
        self._ranks: list[RankTimes] = []
        self._summary = pb.Summary(host_only=True)
        self._devices: dict[str, None] = {}
        self._lacks_kernels = False
        self.losses: list[str] = []
        self.warnings: list[str] = []

    def add(self, file_name: str, events: Events) -> None:
        labels = events.labels
        self.losses += labels.losses
        self.warnings += labels.warnings
        self._summary.world_size = max(self._summary.world_size, labels.world_size)
        kernels = np.flatnonzero(events.kind == Kind.KERNEL)
        self._launches.add_events(
            labels.names, events.name[kernels], events.op[kernels], events.duration[kernels]
        )
        self._add_ops(events)
        self._devices |= {device.name: None for device in labels.devices if device.name}

        activity = Activity(events)
        self._summary.host_only &= activity.host_only
        # JAX runs ahead of its devices, so there a mark on the host is not the device's step.
        marks = _step_marks(events) if self._is_pytorch or activity.host_only else {}
        rows = np.array(list(marks.values()), np.intp)
        start, end = events.start[rows], events.start[rows] + events.duration[rows]
        parts = activity.divide(*((start, end) if marks else activity.extent()))
        name = file_name if labels.rank is None else f"rank {labels.rank}"
        steps = dict(zip(marks, parts, strict=False))
        span = labels.clock_ns, labels.clock_ns + labels.end_ns
        total, peak = parts.sum(axis=0), _peak_memory(events)
        self._ranks.append(RankTimes(name, labels.rank, span, total, steps, peak))

        if activity.host_only and losses.launches_work(events):
            self._lacks_kernels = True
            self.losses.append(
                "The host launched kernels, but the trace records none, so the breakdown is of "
                "the host. Record with ProfilerActivity.CUDA, and without counters."
            )
        if marks and _outlasts(events, kernels, int(start.min()), int(end.max())):
            self.warnings.append(
                "The host runs ahead of the device, so step times understate the device's work. "
                "Synchronize before profiler.step()."
            )
        if labels.out_of_memory:
            self._summary.findings.append(f"An allocation ran out of memory in {name}.")

    def _add_ops(self, events: Events) -> None:
        ops = events.kind == Kind.OP
        if self._is_pytorch:  # As in torch's own table, annotations and runtime calls come off too.
            own = nesting.self_times(events.start, events.duration, events.parent)[ops]
        else:
            start, duration = events.start[ops], events.duration[ops]
            own = nesting.self_times(
                start, duration, nesting.parents(events.track[ops], start, duration)
            )
        self._ops.add_events(events.labels.names, events.name[ops], own)

    def gather(self) -> pb.Summary:
        """All but the verdict and the warnings, which `conclude` adds."""
        summary, kernels = self._summary, self._launches.kernels
        summary.kernel_count, summary.kernel_time_us = kernels.count, kernels.time_us
        summary.top_kernels.extend(self._launches.ranking())
        summary.top_launchers.extend(self._launches.ops.ranking())
        summary.top_ops.extend(self._ops.ranking())
        summary.devices.extend(self._devices)
        if self._is_pytorch and len(joined := ranks.join(self._ranks)) < len(self._ranks):
            self.warnings.append(
                "Some files were recorded one after another, so they count as one rank's steps."
            )
            self._ranks = joined
        summary.ranks.extend(ranks.compare(self._ranks))
        if 1 < len(self._ranks) < summary.world_size:
            self.warnings.append(
                f"The trace has {len(self._ranks):,} of the job's {summary.world_size:,} ranks, "
                "so a straggler may be among the rest."
            )
        summary.breakdown.CopyFrom(as_message(np.mean([r.total for r in self._ranks], axis=0)))
        slowest: dict[StepKey, int] = {}
        for index, rank in enumerate(self._ranks):
            for key, parts in rank.steps.items():
                if (
                    parts[DURATION]
                    > self._ranks[slowest.setdefault(key, index)].steps[key][DURATION]
                ):
                    slowest[key] = index
        for key in sorted(slowest, key=lambda key: key[::-1]):
            breakdown = as_message(self._ranks[slowest[key]].steps[key])
            summary.steps.add(number=key[0], rank_index=slowest[key], breakdown=breakdown)
        return summary

    def conclude(self, parts: pb.Breakdown) -> pb.Summary:
        summary = self._summary
        for step in summary.steps:
            step.bottleneck = verdict.bottleneck(step.breakdown)
            summary.step_times_us.append(step.breakdown.duration_us)
        if self._lacks_kernels:
            summary.verdict = "No verdict: the trace lacks the kernels that the host launched."
        else:
            verdict.conclude(summary, parts)
        if self.losses:
            summary.verdict = verdict.of_a_part(summary.verdict)
        summary.op_time_us = round(sum(op.time_us for op in summary.top_ops), 6)
        if not summary.top_ops:
            hint = " ProfilerActivity.CPU records them." if self._is_pytorch else ""
            self.warnings.append(f"The trace has no ops.{hint}")
        summary.losses.extend(_shortened(self.losses))
        summary.warnings.extend(_shortened(self.losses + self.warnings))
        return summary


def _shortened(notes: list[str]) -> list[str]:
    notes = list(dict.fromkeys(notes))
    if (more := len(notes) - _MAX_WARNINGS) > 0:
        notes[_MAX_WARNINGS:] = [f"There are {more:,} more warnings."]
    return notes


def step_number(name: str) -> int:
    found = _STEP_NUMBER.search(name)
    return int(found[0][-18:]) if found else 0


def _step_marks(events: Events) -> dict[StepKey, int]:
    rows = np.flatnonzero(events.kind == Kind.STEP)
    seen: Counter[int] = Counter()
    marks = {}
    for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
        number = step_number(events.labels.names[events.name[row]])
        seen[number] += 1
        marks[number, seen[number]] = row
    return marks


def _outlasts(events: Events, kernels: NDArray[np.intp], start: int, end: int) -> bool:
    """Whether the kernels launched in a stretch of time take clearly longer than it to run."""
    kernels = kernels[events.launch[kernels] >= 0]
    launched = events.start[events.launch[kernels]]
    if not len(kernels := kernels[(launched >= start) & (launched < end)]):
        return False
    begun = events.start[kernels]
    return bool((begun + events.duration[kernels]).max() - begun.min() > _OUTLASTS * (end - start))


def _peak_memory(events: Events) -> int:
    on_host = np.array([each.on_host for each in events.labels.allocators], bool)
    counted = on_host.all() | ~on_host[events.memory["allocator"]]
    return int(events.memory["used"][counted].max(initial=0))
