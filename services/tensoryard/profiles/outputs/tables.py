"""Tables as plain JSON rows or CSV: xprof's, and those of a summary."""

import csv
import io
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from tensoryard.errors import InvalidArgument, Reason

if TYPE_CHECKING:
    from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb

_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class Table(NamedTuple):
    """One of a summary's or xprof's tables, which a CONVERT job writes as JSON rows or CSV."""

    columns: list[str]
    rows: list[dict[str, Any]]

    def encode(self, encoding: str) -> tuple[str, bytes]:
        """The media type and the data."""
        if encoding != "csv":
            rows = [{column: row.get(column) for column in self.columns} for row in self.rows]
            return "application/json", msgspec.json.encode(rows)
        text = io.StringIO()
        # All text is quoted, or a spreadsheet that splits at semicolons could find a formula in it.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_as_text, self.columns))
        writer.writerows([_as_text(row.get(key)) for key in self.columns] for row in self.rows)
        return "text/csv; charset=utf-8", text.getvalue().encode()


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def xprof_rows(table: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of one of xprof's tables, each by column id."""
    ids = [column["id"] for column in table.get("cols", ())]
    return [
        {key: _whole(cell.get("v")) for key, cell in zip(ids, row["c"], strict=False) if cell}
        for row in table.get("rows", ())
    ]


def _whole(value: Any) -> Any:
    """xprof writes counts as floats."""
    is_count = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_count else value


def of_xprof(data: Any, index: int) -> Table:
    tables = data if isinstance(data, list) else [data]
    if index >= len(tables):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"This tool has no table {index} here. Choose from 0 to {len(tables) - 1}.",
        )
    table = tables[index] or {}
    return Table([column["id"] for column in table.get("cols", ())], xprof_rows(table))


def of_summary(summary: "pb.Summary", name: str) -> Table:
    from tensoryard.api.profiles.v1.profile_converter_pb2 import Bottleneck

    parts = [field.name for field in summary.breakdown.DESCRIPTOR.fields]

    def times(breakdown: "pb.Breakdown") -> list[float]:
        return [getattr(breakdown, part) for part in parts]

    rows: list[list[Any]]
    if name == "steps":
        columns = ["step", "slowest_rank", "bottleneck", *parts]
        rows = [
            [
                step.number,
                summary.ranks[step.rank_index].name if step.HasField("rank_index") else None,
                Bottleneck.Name(step.bottleneck).removeprefix("BOTTLENECK_").lower(),
                *times(step.breakdown),
            ]
            for step in summary.steps
        ]
    elif name == "ranks":
        columns = ["name", "step_count", "straggler", "lag_us", "peak_memory_bytes"]
        rows = [[*(getattr(r, c) for c in columns), *times(r.breakdown)] for r in summary.ranks]
        columns += parts
    elif name == "kernels":
        columns = ["name", "count", "time_us", "launched_by"]
        rows = [
            [row.name, row.count, row.time_us, row.launched_by[0].name if row.launched_by else None]
            for row in summary.top_kernels
        ]
    elif name == "ops":
        columns = ["name", "count", "self_time_us", "kernel_time_us"]
        launched = {row.name: row.time_us for row in summary.top_launchers}
        rows = [[op.name, op.count, op.time_us, launched.get(op.name, 0)] for op in summary.top_ops]
    else:
        columns = ["op", "kernel", "count", "time_us"]
        rows = [
            [op.name, kernel.name, op.count, op.time_us]
            for kernel in summary.top_kernels
            for op in kernel.launched_by
        ]
        rows.sort(key=lambda row: -row[-1])
    return Table(columns, [dict(zip(columns, row, strict=True)) for row in rows])
