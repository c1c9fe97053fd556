"""How the executor's client objects look in Jupyter."""

from collections.abc import Iterable
from html import escape


def table(title: str, rows: Iterable[tuple[str, object]]) -> str:
    """Names and values as HTML. Class names and addresses are the user's, so all is escaped."""
    body = (row([("th", escape(name)), ("td", escape(str(value)))]) for name, value in rows)
    return f"<b>{escape(title)}</b><table>{''.join(body)}</table>"


def row(cells: Iterable[tuple[str, str]]) -> str:
    """A table's row, from each cell's tag and HTML."""
    aligned = (f'<{tag} style="text-align:left">{html}</{tag}>' for tag, html in cells)
    return f"<tr>{''.join(aligned)}</tr>"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
