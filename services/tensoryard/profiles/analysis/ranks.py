"""Compares the ranks of a job, to find the one that the others wait for."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.profiles.analysis.breakdown import COMMUNICATION, DURATION, Parts, as_message

StepKey = tuple[int, int]  # a step's number, and which use of that number it is

_STRAGGLER_SHARE = 0.05


@dataclass(frozen=True)
class RankTimes:
    """How one rank spent its time, which `Summarizer` collects to compare the ranks."""

    name: str
    number: int | None
    span: tuple[int, int]  # on the recording machine's clock, in nanoseconds
    total: Parts
    steps: dict[StepKey, Parts]
    peak_memory_bytes: int


def join(files: Sequence[RankTimes]) -> list[RankTimes]:
    """A schedule that repeats writes a file for each cycle. Ranks record at the same time."""
    groups: defaultdict[int | None, list[RankTimes]] = defaultdict(list)
    for file in files:
        groups[file.number].append(file)
    cycles = {number: _one_after_another(group) for number, group in groups.items()}
    return [
        cycles[file.number] or file
        for file in files
        if cycles[file.number] is None or file is groups[file.number][0]
    ]


def _one_after_another(files: Sequence[RankTimes]) -> RankTimes | None:
    """The files as one, or None if two of them overlap in time."""
    files = sorted(files, key=lambda file: file.span)
    if any(later.span[0] < earlier.span[1] for earlier, later in itertools.pairwise(files)):
        return None
    uses: Counter[int] = Counter()
    steps = {}
    for file in files:
        for (number, _), parts in file.steps.items():
            uses[number] += 1
            steps[number, uses[number]] = parts
    return replace(
        files[0],
        span=(files[0].span[0], files[-1].span[1]),
        total=np.sum([file.total for file in files], axis=0),
        steps=steps,
        peak_memory_bytes=max(file.peak_memory_bytes for file in files),
    )


def compare(ranks: Sequence[RankTimes]) -> list[pb.Rank]:
    shared: defaultdict[StepKey | None, dict[int, Parts]] = defaultdict(dict)
    for index, rank in enumerate(ranks):
        for key, parts in rank.steps.items() or [(None, rank.total)]:
            shared[key][index] = parts
    lag, time = np.zeros(len(ranks)), np.zeros(len(ranks))
    for key, rows in shared.items():
        if len(rows) > 1:
            table = np.array(list(rows.values()))
            lag[list(rows)] += _lags(table, is_step=key is not None)
            time[list(rows)] += table[:, DURATION]
    return [
        pb.Rank(
            name=rank.name,
            step_count=len(rank.steps),
            breakdown=as_message(rank.total),
            lag_us=max(round(lag[index]), 0) / 1000,
            straggler=bool(lag[index] > _STRAGGLER_SHARE * time[index]),
            peak_memory_bytes=rank.peak_memory_bytes,
        )
        for index, rank in enumerate(ranks)
    ]


def _lags(table: Parts, is_step: bool) -> list[float]:
    # Collectives make every rank's step equally long. The slow rank is the one that arrives last,
    # and so spends least time in them.
    if table[:, COMMUNICATION].any():
        lateness = -table[:, COMMUNICATION]
    else:
        lateness = table[:, DURATION] * is_step
    ordered = sorted(lateness.tolist())
    # The median of the others depends only on the side of the middle that a rank is on.
    low, high = statistics.median_low(ordered[:-1]), statistics.median_high(ordered[1:])
    return [value - low if value > low else value - high for value in lateness.tolist()]
