"""`tensoryard check`: proves an install on the hardware that it has."""

import enum
import fnmatch
import importlib.util
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from tensoryard import extras
from tensoryard.check.results import START, CheckOptions, Finding, Row, Status
from tensoryard.cli.flags import AsJson, CredentialFlags, flag, with_flag_groups
from tensoryard.cli.output import printable
from tensoryard.errors import FailedPrecondition, InvalidArgument, Reason

Part = enum.StrEnum("Part", ["memory", "executor"])
Hardware = enum.StrEnum("Hardware", ["tpu", "gpu", "cpu"])

# Rows are printed as they come, so the widths are fixed.
_LINE = "{:<8}  {:<18}  {:<6}  {:>7}  {:<31}  {}"


@with_flag_groups
def check(
    credentials: CredentialFlags,
    part: Annotated[Part | None, typer.Argument(help="Default: all that is installed.")] = None,
    address: Annotated[
        str | None, flag("--executor", "The executor's address. Default: a private one.")
    ] = None,
    platform: Annotated[
        Hardware | None,
        flag("--platform", "Fail unless it runs on this.", envvar="TENSORYARD_CHECK_PLATFORM"),
    ] = None,
    only: Annotated[
        list[str] | None, flag("--only", "Run the checks that match, as in 'attention-*'.")
    ] = None,
    timeout: Annotated[
        float,
        flag(
            "--timeout",
            "The seconds for one check.",
            min=1,
            max=86400,
            envvar="TENSORYARD_CHECK_TIMEOUT",
        ),
    ] = 300,
    as_json: AsJson = False,
) -> None:
    """Run real pauses and programs against eager PyTorch, and exit with 1 on a fault."""
    if importlib.util.find_spec("torch") is None:
        raise FailedPrecondition(
            Reason.BAD_CONFIGURATION, "The checks need torch. Run: pip install torch"
        )
    options = CheckOptions(only or (), timeout, address, platform, credentials.as_keywords())
    rows = []
    if not as_json:
        print(_LINE.format("Part", "Check", "Result", "Seconds", "Speed", "Notes"), flush=True)
    for row in _rows(part, options):
        rows.append(row)
        if not as_json:
            print(_line(row), flush=True)

    counts = Counter(row.finding.status for row in rows)
    names = [row.name for row in rows]
    if not counts[Status.FAIL]:
        for pattern in options.only:
            if not fnmatch.filter(names, pattern):
                raise InvalidArgument(Reason.BAD_REQUEST, f"--only {pattern} matches no check.")
    proved = any(row.name != START and row.finding.status is not Status.SKIP for row in rows)
    passed = proved and not counts[Status.FAIL]
    if as_json:
        checks = [
            {"part": row.part, "name": row.name, "seconds": row.seconds, **asdict(row.finding)}
            for row in rows
        ]
        print(json.dumps({"passed": passed, "checks": checks}, indent=2))
    else:
        tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
        verdict = "Passed" if passed else "FAILED" if counts[Status.FAIL] else "Nothing was checked"
        print(f"\n{verdict}: {tally}.")
    raise typer.Exit(0 if passed else 1)


def _rows(chosen: Part | None, options: CheckOptions) -> Iterator[Row]:
    """A part that is not installed is skipped, unless it was asked for."""
    from tensoryard.check import runner

    absent = {}
    if sys.platform != "linux":
        absent[Part.memory] = "It needs Linux."
    if not options.address and extras.missing_modules("executor"):
        absent[Part.executor] = f"Give --executor, or run: {extras.install_command('executor')}"
    for part in [chosen] if chosen else Part:
        if part in absent:
            yield Row(part, START, 0, Finding(absent[part], status=Status.SKIP))
        else:
            yield from runner.run_part(part, options)


def _line(row: Row) -> str:
    found = row.finding
    speeds = ", ".join(
        f"{figure:{',.0f' if figure >= 100 else '.3g'}} {unit}"
        for unit, figure in found.speeds.items()
    )
    seconds = f"{row.seconds:.1f}"
    status = found.status if found.status is Status.PASS else found.status.upper()
    return _LINE.format(row.part, row.name, status, seconds, speeds, printable(found.note))
