"""The client of ProfileConverter."""

import builtins
import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb
from tensoryard.client.process import open_channel
from tensoryard.client.profiles import upload as profile_upload
from tensoryard.client.profiles.diff import Diff, Side
from tensoryard.client.profiles.report import Report
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.rpc.channel import Credentials

_SERVICE = pb.DESCRIPTOR.services_by_name["ProfileConverter"]

_MAX_ROWS = 1000


class ProfileWarning(UserWarning):
    """One of an answer's `warnings`: it is partial, shortened or otherwise could mislead."""


class ConvertOptions(TypedDict, total=False):
    """The fields of the `ConvertOptions` message, which explains each."""

    file_index: int | None
    module: str | None
    encoding: Literal["rows", "csv"] | None
    table: int | None
    start_ms: float | None
    end_ms: float | None
    resolution: int | None
    grouping: Literal["program", "category", "provenance"] | None
    memory_space: int | None
    node: str | None


@dataclass(frozen=True)
class ToolData:
    """One tool's result. `warnings` say what it leaves out."""

    data: bytes = field(repr=False)
    content_type: str
    warnings: tuple[str, ...]

    def json(self) -> Any:
        return json.loads(self.data)


class ProfilesClient:
    """Uploads traces, and asks for their summaries and XProf tool data.

    With no address it uses `TENSORYARD_PROFILES`, or else starts a private converter whose traces
    go when the client closes. Each `trace` is what `upload` returned, or its id. Each `timeout`
    is in seconds. Each of an answer's `warnings` is also issued as a `ProfileWarning`.
    """

    def __init__(self, address: str | None = None, **credentials: Unpack[Credentials]) -> None:
        address = address or os.environ.get("TENSORYARD_PROFILES")
        self._channel = open_channel("profiles", _SERVICE, address, credentials)

    def upload(self, *paths: str | os.PathLike[str], timeout: float | None = None) -> pb.Trace:
        """Stores one profile: a file, one for each host or rank, a log directory or an archive.

        Nothing is sent twice: a stored trace is skipped, and an interrupted upload resumes.
        """
        return profile_upload.upload(self._channel, paths, timeout)

    def summary(
        self, trace: pb.Trace | str, top: int = 10, *, timeout: float | None = None
    ) -> pb.Summary:
        """The verdict, the steps, and the `top` longest kernels and ops (at most 1000)."""
        if top < 1:
            raise InvalidArgument(Reason.BAD_REQUEST, f"top is {top}. Ask for 1 row or more.")
        summary = self._summary(trace, top, timeout)
        _warn(summary.warnings)
        return summary

    def tools(self, trace: pb.Trace | str, *, timeout: float | None = None) -> pb.ListToolsResponse:
        """The `tools` that have data for this trace, and its HLO `modules`."""
        request = pb.ListToolsRequest(trace_id=_id(trace))
        return self._channel.call(request, pb.ListToolsResponse, timeout)

    def convert(
        self,
        trace: pb.Trace | str,
        tool: str,
        *,
        timeout: float | None = None,
        **options: Unpack[ConvertOptions],
    ) -> ToolData:
        """One tool's data, in XProf's own format unless `encoding` is "rows" or "csv"."""
        result = self._convert(trace, tool, options, timeout)
        _warn(result.warnings)
        return result

    def report(
        self,
        trace: pb.Trace | str,
        *,
        file_index: int | None = None,
        start_ms: float | None = None,
        end_ms: float | None = None,
        timeout: float | None = None,
    ) -> Report:
        """An HTML page that works offline and shows in Jupyter. Options narrow its timeline."""
        part = ConvertOptions(file_index=file_index, start_ms=start_ms, end_ms=end_ms)
        timeline = self._convert(trace, "timeline", part, timeout)
        report = Report.of(
            self.get(trace, timeout=timeout),
            self._summary(trace, _MAX_ROWS, timeout),
            timeline.json(),
            timeline.warnings,
        )
        _warn(report.warnings)
        return report

    def diff(
        self, before: pb.Trace | str, after: pb.Trace | str, *, timeout: float | None = None
    ) -> Diff:
        """What got slower from one trace to another."""

        def side(trace: pb.Trace | str) -> Side:
            summary = self._summary(trace, 1, timeout)
            kernels, ops = (self._convert(trace, name, {}, timeout) for name in ("kernels", "ops"))
            summary.warnings[:] = kernels.warnings  # Less those about cuts that a diff never sees.
            return Side(summary, kernels.json(), ops.json())

        diff = Diff.between(side(before), side(after))
        _warn(diff.warnings)
        return diff

    def list(self, *, timeout: float | None = None) -> builtins.list[pb.Trace]:
        """Your traces, newest first."""
        traces: builtins.list[pb.Trace] = []
        request = pb.ListTracesRequest(page_size=1000)
        while True:
            page = self._channel.call(request, pb.ListTracesResponse, timeout)
            traces += page.traces
            if not page.next_page_token:
                return traces
            request.page_token = page.next_page_token

    def get(self, trace: pb.Trace | str, *, timeout: float | None = None) -> pb.Trace:
        request = pb.GetTraceRequest(trace_id=_id(trace))
        return self._channel.call(request, pb.GetTraceResponse, timeout).trace

    def delete(self, trace: pb.Trace | str, *, timeout: float | None = None) -> None:
        """Removes the trace and everything made from it."""
        request = pb.DeleteTraceRequest(trace_id=_id(trace))
        self._channel.call(request, pb.DeleteTraceResponse, timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _summary(self, trace: pb.Trace | str, top: int, timeout: float | None) -> pb.Summary:
        request = pb.SummarizeTraceRequest(trace_id=_id(trace), top=min(top, _UINT32_MAX))
        return self._channel.call(request, pb.SummarizeTraceResponse, timeout).summary

    def _convert(
        self, trace: pb.Trace | str, tool: str, options: ConvertOptions, timeout: float | None
    ) -> ToolData:
        request = pb.ConvertRequest(trace_id=_id(trace), tool=tool, options=_options(options))
        replies = self._channel.download(request, pb.ConvertResponse, timeout)
        first = next(replies)
        data = b"".join([first.data, *(reply.data for reply in replies)])
        return ToolData(data, first.content_type, tuple(first.warnings))


_UINT32_MAX = 2**32 - 1


def _warn(texts: Iterable[str]) -> None:
    for text in texts:
        warnings.warn(text, ProfileWarning, stacklevel=3)


def _id(trace: pb.Trace | str) -> str:
    return trace.trace_id if isinstance(trace, pb.Trace) else str(trace)


def _options(options: ConvertOptions) -> pb.ConvertOptions:
    message = pb.ConvertOptions()
    for name, value in options.items():
        if name not in ConvertOptions.__annotations__:
            raise TypeError(f"convert() got an unexpected keyword argument {name!r}")
        if value is None:
            continue
        is_enum = message.DESCRIPTOR.fields_by_name[name].enum_type is not None
        fields: dict[str, Any] = {name: f"{name}_{value}".upper() if is_enum else value}
        try:
            message.MergeFrom(pb.ConvertOptions(**fields))
        except (TypeError, ValueError):
            raise InvalidArgument(
                Reason.BAD_REQUEST, f"{name} cannot be {value!r}. See `ConvertOptions`."
            ) from None
    return message
