"""Decodes the events of a Chrome trace a piece at a time, so that no file is ever held whole.

A piece runs from the start of one event to something that looks like the end of another. If it
decodes as an array, that was an end. If not, the pieces shrink until one event is to blame, and
that one alone takes the slow way through `repair`.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from tensoryard.errors import InvalidArgument
from tensoryard.profiles import limits
from tensoryard.profiles.readers import repair
from tensoryard.profiles.storage import sniff
from tensoryard.sizes import KiB, format_size

E = TypeVar("E")

_MAX_PIECE_BYTES = 128 * KiB
_MIN_PIECE_BYTES = 256
_LOOKAHEAD_BYTES = 64 * KiB

_BOM = rb"(?:\xef\xbb\xbf)*"
ARRAY_START = re.compile(rb"\A" + _BOM + rb'\s*\[|"traceEvents"\s*:\s*\[')
BETWEEN_EVENTS = re.compile(rb'\}\s*,\s*\{(?=\s*"[\w ]+"\s*:)')
_GAP = re.compile(rb"[\s,]*+")
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

EXPORT = "Upload the file that torch.profiler's export_chrome_trace writes."


class Document(Generic[E]):
    """A Chrome trace, which the Kineto reader iterates over for lists of events.

    Attributes:
        envelope: The JSON object around the events, without them. None if it is beyond repair.
        cut_off: Whether the file ends early. Both are known once the iteration has ended.
    """

    def __init__(self, name: str, text: Iterator[bytes], event: type[E]) -> None:
        self._name, self._source = name, text
        self._decoder = msgspec.json.Decoder(list[event])  # type: ignore[valid-type]
        self._text, self._at, self._dropped, self._ended = b"", 0, 0, False
        self.envelope: bytes | None = None
        self.cut_off = False

    def __iter__(self) -> Iterator[list[E]]:
        head = self._head()
        yield from self._events()
        self._close(head)

    def _head(self) -> bytes:
        self._fill(_LOOKAHEAD_BYTES)
        while not (start := ARRAY_START.search(self._text)):
            if self._ended or len(self._text) > limits.MAX_JSON_VALUE_BYTES:
                if self._ended and _is_unfinished(self._text):
                    raise sniff.cut_off(self._name)
                raise sniff.bad_trace(self._name, f"is JSON but has no traceEvents. {EXPORT}")
            self._fill(2 * len(self._text))
        self._at = start.end()
        return self._text[: self._at].lstrip(b"\xef\xbb\xbf \t\r\n")

    def _events(self) -> Iterator[list[E]]:
        span = _MAX_PIECE_BYTES
        while True:
            self._fill(span + _LOOKAHEAD_BYTES)
            if cut := BETWEEN_EVENTS.search(self._text, self._at + span):
                piece = memoryview(self._text)[self._at : cut.start() + 1]
                try:
                    events = self._decoder.decode(b"".join((b"[", piece, b"]")))
                except _UNREADABLE:
                    pass
                else:
                    self._at = cut.end() - 1
                    span = min(max(2 * span, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
                    yield events
                    continue
            if span:
                span = span // 4 if span > _MIN_PIECE_BYTES else 0
            elif events := self._one_event():
                yield events
            else:
                return

    def _one_event(self) -> list[E]:
        """Nothing at the end of the array or of the file."""
        while True:
            try:
                if self._next_byte() in b"]":
                    return []
                event, end = repair.mend(self._text, self._at, self._ended)
                events: list[E] = self._decoder.decode(b"[" + event + b"]")
                self._at = end
                self._next_byte()
                return events
            except repair.Unfinished:
                if self._ended:
                    self._at = len(self._text)
                    return []
                if (held := len(self._text) - self._at) > limits.MAX_JSON_VALUE_BYTES:
                    limit = format_size(limits.MAX_JSON_VALUE_BYTES)
                    raise self._damage(self._at, f"an event runs on for over {limit}") from None
                self._fill(2 * held)
            except repair.Beyond as failure:
                if self._only_zeros_from(failure.position):
                    return []
                raise self._damage(failure.position, "the JSON is invalid") from None
            except RecursionError:
                raise self._damage(self._at, "an event is nested too deeply") from None
            except msgspec.DecodeError as error:
                raise sniff.bad_trace(
                    self._name, f"is not a PyTorch trace: {error}. {EXPORT}"
                ) from None

    def _close(self, head: bytes) -> None:
        self._fill(limits.MAX_JSON_VALUE_BYTES)
        tail = self._text[self._at :].rstrip(b"\0\x1a \t\r\n")
        is_joined = tail[1:].strip() if head == b"[" else ARRAY_START.search(tail)
        if is_joined or not self._ended:
            raise self._damage(self._at, "more follows the events, as if two files were joined")
        if head == b"[":
            self.envelope, self.cut_off = b"{}", self.cut_off or not tail
            return
        self.cut_off |= not tail.endswith(b"}")
        for rest in (tail, b"]}"):
            try:
                self.envelope = repair.mend(head + rest, 0)[0]
                return
            except (repair.Unfinished, repair.Beyond):
                continue

    def _next_byte(self) -> bytes:
        """Moves past white space and commas. Empty at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._at = gap.end() if gap else self._at
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._fill(_LOOKAHEAD_BYTES)

    def _only_zeros_from(self, position: int) -> bool:
        """A file system fills what a crashed machine had not yet written with zeros."""
        if self._text[position:].strip(b"\0") or any(p.strip(b"\0") for p in self._source):
            return False
        self._at, self._ended = len(self._text), True
        return True

    def _fill(self, size: int) -> None:
        held = len(self._text) - self._at
        if held >= size or self._ended:
            return
        parts = [self._text[self._at :]]
        try:
            while held < size:
                parts.append(next(self._source))
                held += len(parts[-1])
        except (StopIteration, EOFError) as end:
            self._ended, self.cut_off = True, isinstance(end, EOFError)
        self._text, self._at, self._dropped = b"".join(parts), 0, self._dropped + self._at

    def _damage(self, position: int, cause: str) -> InvalidArgument:
        nearby = self._text[max(0, position - 30) : position + 50].decode(errors="replace")
        return sniff.damaged(
            self._name, f"{cause} at byte {self._dropped + position:,}, near {nearby!r}"
        )


def _is_unfinished(text: bytes) -> bool:
    try:
        msgspec.json.decode(text.lstrip(codecs.BOM_UTF8).rstrip(b"\0"), type=msgspec.Raw)
    except _UNREADABLE as error:
        return "truncated" in str(error)
    return False
