"""The token file: which bearer tokens are in force, and for whom."""

import codecs
import enum
import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tensoryard.rpc.security.reloading import PartlyUsable, Reloading

_MIN_TOKEN_LENGTH = 16


class Access(enum.IntEnum):
    """What a caller may do. Each level includes those below it."""

    metrics = 0
    read = 1
    control = 2


@dataclass(frozen=True)
class Principal:
    """A caller, by the name that owns its data."""

    name: str = "default"
    access: Access = Access.control


class TokenFile:
    """The tokens that are in the file now. One that is gone, or on a bad line, is unknown."""

    def __init__(self, path: Path) -> None:
        self._tokens = Reloading[dict[bytes, Principal]]([path], parse_tokens, unusable={})

    def find(self, token: str) -> Principal | None:
        return self._tokens.get().get(_hash(token))


def parse_tokens(contents: bytes) -> dict[bytes, Principal]:
    """Reads lines of `TOKEN [PRINCIPAL [ACCESS]]` into principals by token hash.

    Raises `PartlyUsable`, with the tokens that no fault touches, if any line is bad.
    """
    wide = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = contents.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    lines = {n: line.split() for n, line in enumerate(text.splitlines(), 1)}
    lines = {n: words for n, words in lines.items() if words and not words[0].startswith("#")}
    if not lines:
        raise ValueError("it holds no token.")
    faults = _shared_faults(lines)
    faults |= {n: f"line {n} {fault}" for n, words in lines.items() if (fault := _fault(*words))}
    tokens = {
        _hash(words[0]): _principal(*words[1:]) for n, words in lines.items() if n not in faults
    }
    if faults:
        raise PartlyUsable(faults[min(faults)], tokens)
    return tokens


def _fault(token: str, *rest: str) -> str | None:
    if len(rest) > 2 or (len(rest) == 2 and rest[1] not in Access.__members__):
        return "must be TOKEN [PRINCIPAL [metrics|read|control]]."
    if rest in (("read",), ("control",), ("metrics",)):  # or "TOKEN read" would be a control token
        return f"names no principal. Write TOKEN PRINCIPAL {rest[0]}."
    if rest and "\N{REPLACEMENT CHARACTER}" in rest[0]:
        return "has a principal that is not UTF-8."
    if len(token) < _MIN_TOKEN_LENGTH or not token.isascii():
        return (
            f"must start with a token of {_MIN_TOKEN_LENGTH} or more ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return None


def _shared_faults(lines: dict[int, list[str]]) -> dict[int, str]:
    """Faults between lines count against each, since any of them may be the one that is meant."""
    places = defaultdict(list)
    for number, (token, *_) in lines.items():
        places[token].append(number)
    bare = [number for number, words in lines.items() if len(words) == 1 and not _fault(*words)]
    faults = {}
    if len(bare) > 1:
        fault = (
            f"lines {bare[0]} and {bare[1]} name no principal, so their holders would share all "
            "their data. Write a name after each token: `default` keeps the data stored so far."
        )
        faults = dict.fromkeys(bare, fault)
    for numbers in places.values():
        if len(numbers) > 1:
            fault = f"the token on line {numbers[1]} stands on an earlier line too."
            faults |= dict.fromkeys(numbers, fault)
    return faults


def _principal(name: str = Principal.name, access: str = Principal.access.name) -> Principal:
    return Principal(name, Access[access])


def _hash(token: str) -> bytes:
    # Looking up a hash takes no longer for a nearly right token than for a wrong one.
    return hashlib.sha256(token.encode()).digest()
