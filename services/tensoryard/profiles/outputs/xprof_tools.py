"""The calls into xprof. All `paths` lie in one folder that holds no other profile."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

# The public functions turn a failure into None. Only the binding beneath them has its text.
from xprof.convert import _pywrap_profiler_plugin, raw_to_tool_data
from xprof.protobuf import trace_events_old_pb2

from tensoryard.errors import FailedPrecondition, Internal, InvalidArgument, Reason
from tensoryard.profiles.outputs.tables import xprof_rows
from tensoryard.profiles.tools import XPROF_TOOLS, ToolOptions
from tensoryard.sizes import KiB

_MODULE_SUFFIX = ".hlo_proto.pb"
_NO_MODULE = "NO_MODULE"
_NO_OPTIONS = ToolOptions()
_MAX_MS = 9e9  # xprof counts picoseconds in 64 bits.

# xprof keeps this many of the longest rows and drops the rest.
_KERNEL_ROWS = 1000
_FRAMEWORK_OP_ROWS = 500
_ROOFLINE_ROWS = 1000
_MEMORY_SNAPSHOTS = 1000
_EMPTY_RESULT_BYTES = 64 * KiB  # No larger result is without data.


def with_data(paths: Sequence[Path]) -> list[str]:
    """xprof names some tools for every trace and others for none, so each is tried."""
    named = _call([str(path) for path in paths], "tool_names", {})[0].decode().split(",")
    named += ["pod_viewer", "smart_suggestion", "trace_viewer"]

    def has_data(tool: str) -> bool:
        if "module" in XPROF_TOOLS[tool].options:
            return bool(_module_files(paths))
        if tool.startswith("trace_viewer"):
            return True
        choices = [[path] for path in paths] if XPROF_TOOLS[tool].one_file else [list(paths)]
        try:
            return any(not is_empty(tool, convert(choice, tool)[1]) for choice in choices)
        except Internal:
            return False

    return [tool for tool in XPROF_TOOLS if tool in named and has_data(tool)]


def modules(paths: Sequence[Path]) -> tuple[str, ...]:
    """Also leaves a file for each HLO module beside `paths`, which the viewers then read."""
    if not _module_files(paths):
        _call([str(path) for path in paths], "tool_names", {})
    return _module_files(paths)


def _module_files(paths: Sequence[Path]) -> tuple[str, ...]:
    files = paths[0].parent.glob(f"*{_MODULE_SUFFIX}")
    names = {file.name.removesuffix(_MODULE_SUFFIX) for file in files} - {_NO_MODULE}
    # A name that is not UTF-8 can be neither listed nor asked for.
    return tuple(sorted(name for name in names if name.isprintable()))


def convert(
    paths: Sequence[Path], tool: str, options: ToolOptions = _NO_OPTIONS
) -> tuple[str, bytes]:
    """The media type and the data."""
    takes_module = "module" in XPROF_TOOLS[tool].options
    module = _choose_module(modules(paths), tool, options.module) if takes_module else ""
    graph = {"type": "graph", "format": "dot", "node_name": options.node, "graph_width": 3}
    window = {"start_time_ms": options.start_ms, "end_time_ms": options.end_ms}
    parameters = {
        "module_name": module,
        "memory_space": str(options.memory_space),
        "graph_viewer_options": {
            "module_name": module,
            **(graph if options.node else {"type": "long_txt"}),
        },
        "group_by": options.grouping or "program",
        "host": "ALL_HOSTS",
        "hosts": [path.name.partition(".")[0] for path in paths],
        "trace_viewer_options": {
            "resolution": str(options.resolution),
            **{k: str(min(max(ms, 1e-9), _MAX_MS)) for k, ms in window.items() if ms is not None},
        },
    }

    def call(paths: Sequence[str], tool: str, settings: dict[str, Any]) -> tuple[bytes, bool]:
        data = _call(paths, tool, settings)[0]
        return _crop(data, options) if tool == "trace_viewer" else data, True

    data, content_type = raw_to_tool_data.xspace_to_tool_data(
        [str(path) for path in paths], tool, parameters, call
    )
    if data is None:
        raise Internal(Reason.CONVERSION_FAILED, f"XProf cannot make {tool}. Try another tool.")
    if tool == "graph_viewer":
        content_type = "text/vnd.graphviz" if options.node else "text/plain"
    return content_type, data.encode() if isinstance(data, str) else data


def decode(data: bytes) -> Any:
    return msgspec.json.decode(data.decode(errors="replace"))


def omissions(tool: str, data: bytes, options: ToolOptions = _NO_OPTIONS) -> list[str]:
    """What xprof left out of a result without saying so."""
    if tool == "kernel_stats" and len(xprof_rows(decode(data))) >= _KERNEL_ROWS:
        return [
            f"XProf keeps only the {_KERNEL_ROWS} longest kernel rows. The tool `kernels` has all."
        ]
    if tool == "framework_op_stats":
        places = [row.get("host_or_device") for row in xprof_rows(decode(data)[0])]
        if max(map(places.count, ("Host", "Device"))) >= _FRAMEWORK_OP_ROWS:
            return [
                f"XProf keeps only the {_FRAMEWORK_OP_ROWS} longest framework ops of the host and "
                "of the device. The rest are left out."
            ]
    if tool == "roofline_model":
        ranks = (row.get("rank", 0) for row in xprof_rows(decode(data)[0]))
        if max(ranks, default=0) >= _ROOFLINE_ROWS - 1:  # Row 0 is the whole program.
            return [f"XProf keeps only the {_ROOFLINE_ROWS} longest rows. `hlo_stats` has all ops."]
    if tool == "op_profile" and any(map(_is_pruned, decode(data).values())):
        return ["XProf lists only the longest ops of a large group. `hlo_stats` has all."]
    if tool == "memory_profile":
        allocators = decode(data).get("memoryProfilePerAllocator", {}).values()
        if any(len(a.get("sampledTimelineSnapshots", ())) >= _MEMORY_SNAPSHOTS for a in allocators):
            return [f"XProf samples each allocator's timeline down to {_MEMORY_SNAPSHOTS} points."]
    if options.resolution:
        return [
            f"Events too short to see in {options.resolution} pixels may be left out. "
            "Narrow the window, or give no resolution."
        ]
    return []


def _is_pruned(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    children = node.get("children", ())
    return node.get("numChildren", 0) > len(children) or any(map(_is_pruned, children))


def is_empty(tool: str, data: bytes) -> bool:
    """Whether a result is only the frame of one."""
    always_has_data = ("overview_page", "memory_viewer", "graph_viewer", "trace_viewer")
    if len(data) > _EMPTY_RESULT_BYTES or tool.startswith(always_has_data):
        return False
    value = decode(data) if data else {}
    match tool:
        case "memory_profile":
            return not value.get("memoryProfilePerAllocator")
        case "op_profile":
            roots = [root for key, root in value.items() if key.endswith("ExcludeIdle")]
            return not any(root.get("children") for root in roots)
        case "pod_viewer":
            return not value.get("podStatsSequence", {}).get("podStatsMap")
        case "smart_suggestion":
            return not value.get("suggestions")
    tables = value if isinstance(value, list) else [value]
    main = XPROF_TOOLS[tool].main_table
    rows = [row for table in tables[main : main + 1] for row in xprof_rows(table)]
    # These rows are there even when nothing ran.
    return all({"IDLE", "Program", "Avg"} & set(row.values()) for row in rows)


def _call(paths: Sequence[str], tool: str, options: dict[str, Any]) -> tuple[bytes, bool]:
    data, succeeded = _pywrap_profiler_plugin.xspace_to_tools_data(paths, tool, options)
    if not succeeded:
        said = data.decode(errors="replace") if isinstance(data, bytes) else str(data)
        said = said.replace(f"{Path(paths[0]).parent}/", "").strip().rstrip(".")
        raise Internal(
            Reason.CONVERSION_FAILED,
            f"XProf could not make {tool}: {said[:1000] or 'no reason given'}. "
            "Other tools may still work on this trace.",
        )
    return data, True


def _crop(data: bytes, options: ToolOptions) -> bytes:
    """The older trace viewer knows no window."""
    if options.start_ms is None and options.end_ms is None:
        return data
    start_ps = (options.start_ms or 0) * 1e9
    end_ps = math.inf if options.end_ms is None else options.end_ms * 1e9
    trace = trace_events_old_pb2.Trace.FromString(data)
    inside = [
        event
        for event in trace.trace_events
        if start_ps - event.duration_ps <= event.timestamp_ps <= end_ps
    ]
    cropped = trace_events_old_pb2.Trace(devices=trace.devices, trace_events=inside)
    return bytes(cropped.SerializeToString())


def _choose_module(names: Sequence[str], tool: str, module: str) -> str:
    """Only a name that xprof listed is handed back to it, for it opens a file of that name."""
    if not names:
        raise FailedPrecondition(
            Reason.TOOL_UNAVAILABLE, f"{tool} needs an HLO module, and this trace has none."
        )
    matches = [name for name in names if module in ("", name, name.partition("(")[0])]
    if len(matches) == 1:
        return matches[0]
    problem = f"{tool} needs a module" if matches else f"The trace has no module {module[:200]!r}"
    choices = ", ".join(matches or names)[:2000]
    raise InvalidArgument(Reason.BAD_REQUEST, f"{problem}. Choose from: {choices}.")
