"""Byte counts as people write and read them."""

import re
from decimal import Decimal

from tensoryard.errors import InvalidArgument, Reason

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Reads 4096, "40GiB" or "1.5 GB" as bytes. As in Kubernetes, G is 1000³ and Gi is 1024³.

    Raises:
        InvalidArgument: It is not a size.
    """
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise InvalidArgument(
            Reason.BAD_REQUEST, f"{size!r} is not a size. Write it like 4096, 512MiB or 40GiB."
        )
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    """Writes a number of bytes in the largest binary unit that it fills, such as "1.5 GiB"."""
    for unit, scale in (("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
