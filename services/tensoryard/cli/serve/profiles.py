"""`tensoryard serve profiles`."""

import re
from typing import Annotated

from tensoryard.cli.flags import flag, with_flag_groups
from tensoryard.cli.serve.shell import Quota, ServerFlags, start
from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.sizes import parse_size

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@with_flag_groups
def profiles(
    server: ServerFlags,
    storage: Annotated[
        str | None, flag("--storage", "s3://BUCKET/PREFIX, for replicas. Default: --data-dir.")
    ] = None,
    storage_endpoint: Annotated[
        str | None, flag("--storage-endpoint", "The URL of an S3 server other than Amazon's.")
    ] = None,
    storage_limit: Annotated[
        str, flag("--storage-limit", "The most that all traces may take.")
    ] = "256GiB",
    quota: Quota = "64GiB",
    retention: Annotated[
        str, flag("--retention", "Delete a trace this long after its last upload: 12h, 30d or off.")
    ] = "off",
    disk_cache: Annotated[
        str, flag("--disk-cache", "The most that cached results may take in --data-dir.")
    ] = "32GiB",
    workers: Annotated[int, flag("--workers", "Conversions that run at once.", min=1)] = 2,
    worker_memory: Annotated[
        str, flag("--worker-memory", "The most for one conversion.")
    ] = "16GiB",
    worker_seconds: Annotated[
        float, flag("--worker-seconds", "The longest that one conversion may take.", min=0)
    ] = 600,
) -> None:
    """Run the ProfileConverter, which turns traces into XProf tool data and summaries."""
    start(
        "profiles",
        server,
        storage=storage,
        storage_endpoint=storage_endpoint,
        storage_limit_bytes=parse_size(storage_limit),
        quota_bytes=parse_size(quota),
        retention_seconds=_parse_period(retention),
        disk_cache_bytes=parse_size(disk_cache),
        workers=workers,
        worker_memory_bytes=parse_size(worker_memory),
        worker_seconds=worker_seconds,
    )


def _parse_period(text: str) -> float | None:
    if text == "off":
        return None
    if (match := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([smhd])", text)) and float(match[1]):
        return float(match[1]) * _SECONDS[match[2]]
    raise FailedPrecondition(
        Reason.BAD_CONFIGURATION,
        f"--retention {text!r} is not a period. Write it like 90m, 12h or 30d, or give off.",
    )
