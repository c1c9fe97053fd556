"""What a trace file looks like, and which files of a log directory make up one profile.

The client applies this to folders and the converter to archives, so that both pick the same files.
"""

import enum
import json
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from tensoryard.errors import InvalidArgument, Reason
from tensoryard.sizes import GiB, KiB

HEAD_BYTES = 64 * KiB
MAX_XPLANE_BYTES = 2 * GiB - 1  # the largest protobuf that can be parsed
GZIP_MAGIC = b"\x1f\x8b"


class Format(enum.StrEnum):
    """What a file holds, as `identify` tells from its first bytes."""

    XPLANE = "xplane"
    KINETO = "kineto"
    ARCHIVE = "archive"


# Both may open with 0x0A: a newline in JSON, the tag of `planes` in an XSpace. There, a length
# follows, and then the tag of the plane's id or name, neither of which JSON allows.
_XPLANE = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f][\x08\x12]")
_JSON = re.compile(r'\ufeff*[ \t\r\n]*(\{[ \t\r\n]*(["}]|\Z)|\[[ \t\r\n]*([{\]]|\Z))')
_ARCHIVE = re.compile(rb"PK\x03\x04|PK\x05\x06|.{257}ustar(\0|  \0)", re.DOTALL)
_TRACE_KEY = re.compile(r'"(traceEvents|deviceProperties|distributedInfo|ph)"\s*:')

_XPLANE_NAME = re.compile(r".*\.xplane\.pb(\.gz)?", re.IGNORECASE | re.DOTALL)
_JSON_NAME = re.compile(r".*trace\.json(\.gz)?", re.IGNORECASE | re.DOTALL)
_RANK_FOLDER = re.compile(r"(rank|worker|host|node)[-_=]?\d+", re.IGNORECASE)


def identify(head: bytes) -> Format | None:
    """The format of a file whose plain bytes start with `head`."""
    if _ARCHIVE.match(head):
        return Format.ARCHIVE
    if _XPLANE.match(head):
        return Format.XPLANE
    return Format.KINETO if _JSON.match(text_of(head)) else None


def plain_head(head: bytes) -> bytes:
    """Undoes gzip, if any, on the start of a file. Raises `zlib.error` if that is invalid."""
    if head.startswith(GZIP_MAGIC):
        return zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
    return head


def text_of(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), errors="replace")


def choose(place: str, names: Iterable[str], read_head: Callable[[str], bytes]) -> list[str]:
    """The one profile among `names`, which are relative paths in the folder or archive `place`."""
    paths = {name: PurePosixPath(name) for name in sorted(names, key=_natural_order)}
    # Hidden files include the "._" twins that macOS leaves on other file systems.
    paths = {n: p for n, p in paths.items() if not any(part[0] == "." for part in p.parts)}
    xplanes = [name for name in paths if _XPLANE_NAME.fullmatch(name)]
    taken = {paths[name].parent for name in xplanes}  # JAX puts a lossy JSON copy beside each.
    formats = {
        name: Format.KINETO if _JSON_NAME.fullmatch(name) else _trace_format(read_head(name))
        for name, path in paths.items()
        if path.parent not in taken or ".pt.trace.json" in path.name
    }
    chosen = xplanes + [name for name, kind in formats.items() if kind == Format.KINETO]
    # Other protobufs can start as an XPlane does, so one under another name is the last resort.
    chosen = chosen or [name for name, kind in formats.items() if kind == Format.XPLANE]
    if not chosen:
        raise InvalidArgument(
            Reason.BAD_TRACE,
            f"{place} holds no trace. It should have an .xplane.pb file, or the JSON that "
            "torch.profiler exports.",
        )
    runs = {_RANK_FOLDER.sub("", str(paths[name].parent)): paths[name].parent for name in chosen}
    if len(runs) > 1:
        raise InvalidArgument(
            Reason.BAD_TRACE,
            f"{place} holds traces in {len(runs)} folders. Give only the run that you mean, or "
            f"the folders of its ranks: {', '.join(map(str, list(runs.values())[-10:]))}",
        )
    return chosen


def _trace_format(head: bytes) -> Format | None:
    try:
        head = plain_head(head)
    except zlib.error:
        return None
    kind = identify(head)
    return None if kind == Format.KINETO and not _TRACE_KEY.search(text_of(head)) else kind


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
