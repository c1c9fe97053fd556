"""A file that is read in parts, by several processes, gives what it gives when read whole."""

import json

import msgspec
import pytest

from tensoryard import errors
from tensoryard.profiles.jobs.job import Source
from tensoryard.profiles.readers import kineto as reader
from tensoryard.profiles.readers import parts
from tests.profiles.traces import allocation, as_pytorch_writes, event, kineto, launched, read, step

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

EVENTS = []
for number in range(30):
    at = 10**15 + 100 * number
    EVENTS += [step(number, at, 100), *launched(f'k"{number % 7}', at + 2, at + 5, 1.5, number % 3)]
    EVENTS += [event("cpu_op", f"op{number}", at, 9, **{"Input Dims": [[number % 11]]})]
    EVENTS += [allocation(at, 1, number, device=number // 8), event("kernel", "untimed", None, 1)]
EVENTS.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "main"}})
NESTED = [event("kernel", "k", n, 1, x=[{"a": 1}] * 50) for n in range(20)]


def contents(events):
    """Details are numbered in the order of reading, so they are compared by value."""
    labels = msgspec.structs.replace(events.labels, details=[])
    columns = {name: each.tolist() for name, each in vars(events).items() if name != "labels"}
    return columns | {"labels": labels, "detail": [events.labels.details[n] for n in events.detail]}


@pytest.fixture
def in_parts(monkeypatch):
    def start():
        monkeypatch.setattr(parts, "_MIN_PART_BYTES", 1000)
        monkeypatch.setattr(parts, "_CORES", 4)

    return start


@pytest.mark.parametrize(
    ("text", "can_be_cut"),
    [
        (kineto(EVENTS, distributedInfo={"rank": 3}), True),
        (as_pytorch_writes(EVENTS), True),
        (json.dumps(EVENTS).encode(), True),
        (kineto(EVENTS)[:-500], True),
        (kineto(NESTED), False),
        (kineto(EVENTS).decode().encode("utf-16"), False),
        (kineto([event("kernel", "k", 0, 1)] * 150 + EVENTS), False),
    ],
    ids=["clean", "unescaped", "bare", "cut off", "false cuts", "UTF-16", "far apart in time"],
)
def test_parts_give_the_whole(write, in_parts, text, can_be_cut):
    path = write(text)
    whole = read(path)
    in_parts()
    assert bool(reader._build_in_parts(Source("", "", str(path)))) == can_be_cut
    assert contents(read(path)) == contents(whole)


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_damage_in_any_part_is_located_in_the_file(write, in_parts, share):
    text = kineto(EVENTS)
    at = text.index(b'"ph"', int(share * len(text)))
    in_parts()
    with pytest.raises(errors.InvalidArgument, match=f"invalid at byte {at:,}"):
        read(write(text[:at] + b"\0" + text[at:]))
