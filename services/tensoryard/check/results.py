"""What a check is given, and what it finds."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensoryard.rpc.channel import Credentials

START = "start"  # the row for what precedes a part's checks: imports, and reaching the executor


class Status(enum.StrEnum):
    """How a check ended. Only FAIL makes the command fail."""

    PASS = "pass"
    WARN = "warn"  # right, but slower than this hardware allows
    SKIP = "skip"
    FAIL = "fail"


@dataclass(frozen=True)
class Finding:
    """What one check found. `speeds` maps each unit, such as "tokens/s", to its figure."""

    note: str
    speeds: Mapping[str, float] = field(default_factory=dict)
    status: Status = Status.PASS


@dataclass(frozen=True)
class Row:
    """One line of the command's table."""

    part: str
    name: str
    seconds: float
    finding: Finding


@dataclass(frozen=True)
class CheckOptions:
    """The command's flags, as the runner and the parts read them."""

    only: Sequence[str]
    timeout: float
    address: str | None
    platform: str | None
    credentials: "Credentials"


@dataclass(frozen=True)
class Checks:
    """A part that is ready to run: what it found at its start, and its checks in order."""

    start: Finding
    by_name: Mapping[str, Callable[[], Finding]]


class Fault(Exception):
    """Raised by a check that got a wrong result."""
