"""What got slower from one trace to another."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.errors import InvalidArgument, Reason

_PARTS = ("compute", "communication", "copy", "idle")


class Side(NamedTuple):
    """A trace's summary, and the rows of its tools `kernels` and `ops`."""

    summary: pb.Summary
    kernels: list[dict[str, Any]]
    ops: list[dict[str, Any]]


@dataclass(frozen=True)
class Delta:
    """One row of a `Diff`: the time of `name` in each trace, in microseconds."""

    name: str
    before_us: float
    after_us: float

    @property
    def delta_us(self) -> float:
        """How much longer it takes now. It is negative for what got faster."""
        return self.after_us - self.before_us

    @property
    def percent(self) -> float:
        """`delta_us` as a percentage of `before_us`. It is infinite for what is new."""
        if not self.before_us:
            return math.inf if self.after_us else 0.0
        return 100 * self.delta_us / self.before_us


@dataclass(frozen=True)
class Diff:
    """What got slower, as `ProfilesClient.diff` returns it. Times are for one rank.

    Attributes:
        per_step: Whether the times are for one step, as they are if both traces mark steps.
        totals: The figures that a threshold applies to: the median step and the kernel time, or
            the op time where there is neither.
        parts: Compute, communication, copy and idle time.
        kernels: Each kernel that changed, the most slowed first.
        ops: Likewise each op, by its self time.
        warnings: What could make the comparison mislead.
        losses: What either trace lacks, so that the totals cannot show that nothing got slower.
            They are among the `warnings` too.
    """

    per_step: bool
    totals: tuple[Delta, ...]
    parts: tuple[Delta, ...]
    kernels: tuple[Delta, ...]
    ops: tuple[Delta, ...]
    warnings: tuple[str, ...]
    losses: tuple[str, ...] = ()

    @classmethod
    def between(cls, before: Side, after: Side) -> Self:
        summaries = before.summary, after.summary
        per_step = all(summary.step_times_us for summary in summaries)
        ranks = [len(summary.ranks) for summary in summaries]
        # Each rank's steps, so that traces of different lengths and world sizes compare.
        runs = [sum(rank.step_count for rank in s.ranks) for s in summaries] if per_step else ranks

        def change(name: str, old: float, new: float) -> Delta:
            return Delta(name, old / runs[0], new / runs[1])

        def ranked(table: str, column: str) -> tuple[Delta, ...]:
            old, new = ({r["name"]: r[column] for r in getattr(s, table)} for s in (before, after))
            rows = (change(name, old.get(name, 0), new.get(name, 0)) for name in old | new)
            changed = (row for row in rows if not math.isclose(row.before_us, row.after_us))
            return tuple(sorted(changed, key=lambda row: (-row.delta_us, row.name)))

        totals = []
        if per_step:
            medians = (statistics.median(summary.step_times_us) for summary in summaries)
            totals.append(Delta("median step", *medians))
        if any(summary.kernel_count for summary in summaries):
            totals.append(change("kernel time", *(s.kernel_time_us for s in summaries)))
        if not totals:
            totals.append(change("op time", *(summary.op_time_us for summary in summaries)))
        parts = (
            change(part, *(getattr(s.breakdown, f"{part}_us") * len(s.ranks) for s in summaries))
            for part in _PARTS
        )
        unlike = _unlike(*summaries)
        if not all(total.after_us for total in totals) and not unlike:
            unlike = ("The second trace measures no time.",)
        return cls(
            per_step,
            tuple(totals),
            tuple(parts),
            ranked("kernels", "time_us"),
            ranked("ops", "self_time_us"),
            (*_labelled(*(s.warnings for s in summaries)), *unlike, *_devices(*summaries)),
            (*_labelled(*(s.losses for s in summaries)), *unlike),
        )

    def regressions(self, percent: float) -> list[Delta]:
        """The totals that grew by more than `percent`.

        Raises:
            InvalidArgument: None did, but there are `losses`, so that proves nothing.
        """
        if math.isnan(percent):
            raise InvalidArgument(Reason.BAD_REQUEST, "percent is NaN, which nothing exceeds.")
        grown = [total for total in self.totals if round(total.percent, 9) > percent]
        if self.losses and not grown:
            raise InvalidArgument(
                Reason.BAD_TRACE,
                f"These traces are incomplete, so they cannot pass. {self.losses[0]} "
                "Compare two whole recordings that were made alike.",
            )
        return grown


def _labelled(before: Iterable[str], after: Iterable[str]) -> list[str]:
    return [f"Before: {text}" for text in before] + [f"After: {text}" for text in after]


def _unlike(before: pb.Summary, after: pb.Summary) -> tuple[str, ...]:
    """What one trace records and the other does not, though each is whole by itself."""
    found = []
    if bool(before.step_times_us) != bool(after.step_times_us):
        found.append("Only one trace marks steps, so these times are of the whole recordings.")
    if before.kernel_count and not after.kernel_count:
        found.append("Only the first trace records kernels.")
    # The slowest rank counts, and one that crashed leaves no file.
    if len(after.ranks) < min(len(before.ranks), after.world_size):
        found.append(
            f"The second trace has {len(after.ranks):,} of its job's {after.world_size:,} ranks, "
            f"and the first has {len(before.ranks):,}."
        )
    return tuple(found)


def _devices(before: pb.Summary, after: pb.Summary) -> list[str]:
    if set(before.devices) == set(after.devices):
        return []
    old, new = (", ".join(summary.devices) or "none named" for summary in (before, after))
    return [f"The devices differ: {old} before, and {new} after."]
