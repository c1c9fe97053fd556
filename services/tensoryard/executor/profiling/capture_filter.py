"""Cuts a trace of the whole process down to its marked steps, and names CPU ops by module.

A raw trace holds other principals' ops, and the HLO of every program in memory. Events are kept by
an allow-list, and then whatever no kept event refers to is dropped.
"""

import bisect
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensoryard.api.profiles.v1 import xspace_pb2 as pb

_PROGRAMS = b"/host:metadata"
_PROGRAM_ID = re.compile(rb"\((\d+)\)$")


class _Spans:
    """Stretches of time, in picoseconds."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(spans)
        self._starts = [start for start, _ in ordered]
        self._reach = list(itertools.accumulate((end for _, end in ordered), max))

    def overlap(self, start: int, end: int) -> bool:
        count = bisect.bisect_right(self._starts, end)
        return count > 0 and self._reach[count - 1] >= start


def own_steps(raw: bytes, programs: Mapping[bytes, Collection[int]]) -> bytes:
    """`programs` has each serialized HLO module that the steps ran, with those steps' numbers."""
    space = pb.XSpace.FromString(raw)
    hosts = [plane for plane in space.planes if plane.name.startswith(b"/host:")]
    steps = {
        n: s for plane in hosts for line in plane.lines for n, s in _marks(plane, line).items()
    }
    modules = [
        (pb.XlaProgram.Module.FromString(hlo), _Spans(steps[n] for n in numbers if n in steps))
        for hlo, numbers in programs.items()
    ]
    for plane in space.planes:
        if plane.name != _PROGRAMS:
            _keep_events(plane, _Spans(steps.values()))
            _drop_unused_names(plane)
    _keep_programs(space, [module for module, _ in modules])
    for plane in hosts:
        _name_ops(plane, modules)
    return space.SerializeToString()


def _span(line: pb.XLine, event: pb.XEvent) -> tuple[int, int]:
    start = line.timestamp_ns * 1000 + event.offset_ps
    return start, start + event.duration_ps


def _stat_id(plane: pb.XPlane, name: bytes) -> int | None:
    return next((key for key, stat in plane.stat_metadata.items() if stat.name == name), None)


def _stat(stats: Iterable[pb.XStat], key: int | None) -> pb.XStat | None:
    return next((stat for stat in stats if stat.metadata_id == key), None)


def _marks(plane: pb.XPlane, line: pb.XLine) -> dict[int, tuple[int, int]]:
    key = _stat_id(plane, b"step_num")
    numbers = ((_stat(event.stats, key), event) for event in line.events)
    return {_integer(number): _span(line, event) for number, event in numbers if number}


def _keep_events(plane: pb.XPlane, steps: _Spans) -> None:
    """Other host threads compile and move data for anyone meanwhile, so only their ops stay."""
    on_host, op = plane.name.startswith(b"/host:"), _stat_id(plane, b"hlo_op")
    lines = []
    for line in plane.lines:
        own = _Spans(_marks(plane, line).values()) if on_host else steps
        kept = [
            event
            for event in line.events
            if (steps if _stat(event.stats, op) else own).overlap(*_span(line, event))
        ]
        if kept:
            del line.events[:]
            line.events.extend(kept)
            lines.append(line)
    del plane.lines[:]
    plane.lines.extend(lines)


def _all_stats(plane: pb.XPlane) -> Iterator[pb.XStat]:
    yield from plane.stats
    for metadata in plane.event_metadata.values():
        yield from metadata.stats
    for line in plane.lines:
        for event in line.events:
            yield from event.stats


def _drop_unused_names(plane: pb.XPlane) -> None:
    kinds = {event.metadata_id for line in plane.lines for event in line.events}
    for key in set(plane.event_metadata) - kinds:
        del plane.event_metadata[key]
    # The table of stats' names also holds their string values.
    names = {key for stat in _all_stats(plane) for key in (stat.metadata_id, stat.ref_value)}
    for key in set(plane.stat_metadata) - names:
        del plane.stat_metadata[key]


def _integer(stat: pb.XStat) -> int:
    return stat.uint64_value or stat.int64_value % 2**64


def _program_ids(plane: pb.XPlane) -> set[int]:
    key = _stat_id(plane, b"program_id")
    return {_integer(stat) for stat in _all_stats(plane) if stat.metadata_id == key}


def _keep_programs(space: pb.XSpace, own: Sequence[pb.XlaProgram.Module]) -> None:
    """Only a TPU's ids tell programs apart. Elsewhere they count from 0 in each process, and the
    events of an executable from disk keep an id that may now be another program's.
    """
    tpus = (plane for plane in space.planes if plane.name.startswith(b"/device:TPU"))
    ran = {number for plane in tpus for number in _program_ids(plane)}
    for plane in (plane for plane in space.planes if plane.name == _PROGRAMS):
        for key, metadata in list(plane.event_metadata.items()):
            number = _PROGRAM_ID.search(metadata.name)
            hlo = next((stat.bytes_value for stat in metadata.stats if stat.bytes_value), b"")
            # Not whole modules, whose schedules are serialized in no fixed order.
            code = pb.XlaProgram.FromString(hlo).module.computations
            is_own = any(code == module.computations for module in own)
            if not (is_own or (number and int(number[1]) in ran)):
                del plane.event_metadata[key]


def _name_ops(plane: pb.XPlane, modules: Sequence[tuple[pb.XlaProgram.Module, _Spans]]) -> None:
    """XProf finds the names of an accelerator's ops in the HLO, but not those of a CPU's."""
    op = _stat_id(plane, b"hlo_op")
    tables = [(_op_names(module), running) for module, running in modules]
    kinds: dict[bytes, int] = {}
    keys = itertools.count(max(plane.event_metadata, default=0) + 1)
    for line in plane.lines:
        for event in (event for event in line.events if _stat(event.stats, op)):
            instruction, span = plane.event_metadata[event.metadata_id].name, _span(line, event)
            names = {
                table[instruction]
                for table, running in tables
                if instruction in table and running.overlap(*span)
            }
            if len(names) == 1:  # Two programs that ran at once may each have such an instruction.
                if (name := names.pop()) not in kinds:
                    key = kinds[name] = next(keys)
                    plane.event_metadata[key].MergeFrom(pb.XEventMetadata(id=key, name=name))
                event.metadata_id = kinds[name]


def _op_names(module: pb.XlaProgram.Module) -> dict[bytes, bytes]:
    """For each instruction, a name such as "encoder.0/dot_general:dot_general"."""
    bodies = {computation.id: computation.instructions for computation in module.computations}
    names = {}
    for instruction in itertools.chain.from_iterable(bodies.values()):
        called = instruction.called_computation_ids if instruction.opcode == b"fusion" else []
        fused = [inner for key in called for inner in reversed(bodies.get(key, []))]
        # A fusion's time is mostly that of its product, if it has one.
        products = [inner for inner in fused if inner.opcode in (b"dot", b"convolution")]
        paths = (one.metadata.op_name for one in (*products, instruction, *fused))
        if path := next(filter(None, paths), b"").partition(b";")[0]:
            function, _, inside = path.partition(b"/")
            name = inside if function.startswith(b"jit(") and inside else path
            names[instruction.name] = b"%s:%s" % (name, name.rpartition(b"/")[2])
    return names
