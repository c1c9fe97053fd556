"""Puts a breakdown into words."""

import statistics

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb

_LIMITING_SHARE = 0.25
_NOTABLE_SHARE = 0.10
_OUTLIER_RATIO = 1.5

# A title, what the device does meanwhile, and what to try.
_CAUSES = {
    pb.BOTTLENECK_COMMUNICATION: (
        "Communication-bound",
        "does nothing but communicate",
        "Look for a slow rank, overlap collectives with compute, or send less.",
    ),
    pb.BOTTLENECK_COPY: (
        "Copy-bound",
        "does nothing but copy memory",
        "Keep data on the device, or overlap the copies with compute.",
    ),
    pb.BOTTLENECK_INPUT: (
        "Data-loader-bound",
        "waits for the data loader",
        "Give the loader more workers, prefetch, or do less for each sample.",
    ),
    pb.BOTTLENECK_LAUNCH: (
        "Launch-bound",
        "waits for the next kernel's launch",
        "Launch fewer and larger kernels: compile, capture a graph, or raise the batch size.",
    ),
    pb.BOTTLENECK_HOST: (
        "Host-bound",
        "waits for other work on the host",
        "See in the timeline what the host does in the gaps.",
    ),
    pb.BOTTLENECK_IDLE: (
        "Underused",
        "is idle, with no cause in the trace,",
        "See in the timeline what precedes the gaps.",
    ),
}
_OUTSIDE_OPS = (
    "Python-bound",
    "is outside any op",
    "Record Python stacks to see where, or use fewer and larger ops.",
)


def bottleneck(parts: pb.Breakdown) -> pb.Bottleneck.ValueType:
    if not parts.duration_us:
        return pb.BOTTLENECK_UNSPECIFIED
    wastes = _wastes(parts)
    # Short and long waits for the host are one waste, which goes by the name of the larger.
    lesser, greater = sorted((pb.BOTTLENECK_LAUNCH, pb.BOTTLENECK_HOST), key=wastes.__getitem__)
    wastes[greater] += wastes.pop(lesser)
    worst = max(wastes, key=wastes.__getitem__)
    limiting = wastes[worst] >= _LIMITING_SHARE or parts.compute_us < parts.duration_us / 2
    return worst if limiting else pb.BOTTLENECK_COMPUTE


def conclude(summary: pb.Summary, parts: pb.Breakdown) -> None:
    """Fills in the verdict on `parts`, and the findings."""
    summary.bottleneck = cause = bottleneck(parts)
    if cause == pb.BOTTLENECK_UNSPECIFIED:
        summary.verdict = "No verdict: the trace records no ops or kernels."
        return
    subject = "the program" if summary.host_only else "the device"
    computing = f"{parts.compute_us / parts.duration_us:.0%}"
    causes = _CAUSES | ({pb.BOTTLENECK_HOST: _OUTSIDE_OPS} if summary.host_only else {})
    wastes = _wastes(parts)
    if cause == pb.BOTTLENECK_COMPUTE:
        summary.verdict = f"Compute-bound: {subject} computes {computing} of the time."
    else:
        title, doing, advice = causes[cause]
        summary.verdict = (
            f"{title}: {subject} {doing} {wastes.pop(cause):.0%} of the time, and computes "
            f"{computing}. {advice}"
        )
    for other, share in sorted(wastes.items(), key=lambda waste: -waste[1]):
        if share >= _NOTABLE_SHARE:
            _, doing, advice = causes[other]
            summary.findings.append(
                f"{subject.capitalize()} {doing} {share:.0%} of the time. {advice}"
            )
    summary.findings.extend(
        filter(None, (_stragglers(summary), _overlap(parts), _outlier(summary)))
    )


def of_a_part(verdict: str) -> str:
    """The verdict on a trace that lacks some of its run. The title may be all that is read."""
    title, reason = verdict.split(": ", 1)
    return f"{title} (partial trace): {reason} This covers only a part of the run."


def _wastes(parts: pb.Breakdown) -> dict[pb.Bottleneck.ValueType, float]:
    explained = parts.input_wait_us + parts.launch_wait_us + parts.host_wait_us
    times = {
        pb.BOTTLENECK_COMMUNICATION: parts.communication_us,
        pb.BOTTLENECK_COPY: parts.copy_us,
        pb.BOTTLENECK_INPUT: parts.input_wait_us,
        pb.BOTTLENECK_LAUNCH: parts.launch_wait_us,
        pb.BOTTLENECK_HOST: parts.host_wait_us,
        pb.BOTTLENECK_IDLE: parts.idle_us - explained,
    }
    return {cause: time / parts.duration_us for cause, time in times.items()}


def _stragglers(summary: pb.Summary) -> str:
    slow = sorted((rank for rank in summary.ranks if rank.straggler), key=lambda rank: -rank.lag_us)
    if not slow:
        return ""
    share = slow[0].lag_us / slow[0].breakdown.duration_us
    more = f" {len(slow) - 1} more ranks lag too." if len(slow) > 1 else ""
    return f"Straggler: the other ranks wait for {slow[0].name} {share:.0%} of the time.{more}"


def _overlap(parts: pb.Breakdown) -> str:
    total = parts.communication_us + parts.overlap_us
    if total < 0.01 * parts.duration_us:
        return ""
    return f"Compute hides {parts.overlap_us / total:.0%} of the communication."


def _outlier(summary: pb.Summary) -> str:
    if len(summary.steps) < 3 or not (median := statistics.median(summary.step_times_us)):
        return ""
    slowest = max(summary.steps, key=lambda step: step.breakdown.duration_us)
    ratio = slowest.breakdown.duration_us / median
    if ratio < _OUTLIER_RATIO:
        return ""
    return f"Step {slowest.number} takes {ratio:.1f} times as long as the median step."
