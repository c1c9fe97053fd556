"""A trace's report: one HTML file that loads nothing from anywhere.

The trace enters the page only as JSON, which the scripts beside this file turn into text nodes and
canvas labels. The page's policy lets no other script run.
"""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from string import Template
from typing import Any, Self

from google.protobuf.json_format import MessageToDict

from tensoryard.api.profiles.v1 import profile_converter_pb2 as pb

_SCRIPTS = ("shared.js", "tables.js", "timeline.js", "page.js")


@dataclass(frozen=True)
class Report:
    """The `html` page that `ProfilesClient.report` returns, and the `warnings` that it shows."""

    html: str = field(repr=False)
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, trace: pb.Trace, summary: pb.Summary, timeline: Any, warnings: Sequence[str]
    ) -> Self:
        more = len(trace.files) - 1
        title = trace.files[0].name + (f" and {more} more" if more else "")
        data = {
            "title": title,
            "summary": MessageToDict(summary, always_print_fields_with_no_presence=True),
            "timeline": timeline,
            "timelineNotes": [text for text in warnings if text.startswith("The timeline")],
        }
        script = "\n".join(map(_asset, _SCRIPTS))
        html = Template(_asset("page.html")).substitute(
            title=escape(title),
            style=_asset("page.css"),
            # With no "<" in it, nothing in a name can end the script element.
            data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return cls(html, tuple(dict.fromkeys((*summary.warnings, *warnings))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to `path`, as one file that any browser opens."""
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook, and the sandbox its scripts.
        return (
            '<iframe title="Profile report" sandbox="allow-scripts" '
            f'style="width:100%;height:800px;border:0" srcdoc="{escape(self.html)}"></iframe>'
        )


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
