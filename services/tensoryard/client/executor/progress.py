"""Progress bars, as HTML in a notebook and as one line of stderr elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from typing import Any

from tensoryard.sizes import format_size

_REFRESH_SECONDS = 0.25
_WIDTH = 24


@dataclass
class Bar:
    """One progress bar that `showing` draws. A `total_bytes` of 0 is work of unknown length."""

    label: str
    total_bytes: int = 0
    done_bytes: int = 0
    outcome: str = ""
    started: float = field(default_factory=time.monotonic)

    def line(self) -> str:
        filled = round(_WIDTH * (self._fraction() or 0))
        gauge = f" [{'#' * filled:<{_WIDTH}}]" if self.total_bytes else ""
        return f"{self.label}{gauge} {self._status()}"

    def html(self) -> str:
        value = "" if self._fraction() is None else f' value="{self._fraction():.3f}"'
        return f"<progress{value}></progress> {escape(self.label)} {self._status()}"

    def _fraction(self) -> float | None:
        if self.total_bytes:
            return self.done_bytes / self.total_bytes
        return {"": None, "done": 1.0}.get(self.outcome, 0.0)

    def _status(self) -> str:
        sizes = f"{format_size(self.done_bytes)} of {format_size(self.total_bytes)}"
        parts = (self.total_bytes and sizes, f"{time.monotonic() - self.started:.1f} s")
        return ", ".join(part for part in (*parts, self.outcome) if part)


@contextmanager
def showing(label: str, visible: bool | None, total_bytes: int = 0) -> Iterator[Bar]:
    """A bar that redraws itself until the block ends. None shows it in a notebook or a terminal."""
    bar = Bar(label, total_bytes)
    if visible is None:
        visible = _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if not visible:
        yield bar
        return
    draw = _notebook_painter(bar) if _in_notebook() else _terminal_painter(bar)
    ended = threading.Event()

    def refresh() -> None:
        while not ended.wait(_REFRESH_SECONDS):
            draw()

    ticker = threading.Thread(target=refresh, name="progress", daemon=True)
    ticker.start()
    outcome = "stopped"
    try:
        yield bar
        outcome = "done"
    finally:
        ended.set()
        ticker.join()
        bar.outcome = outcome
        draw()


def _in_notebook() -> bool:
    ipython: Any = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _notebook_painter(bar: Bar) -> Callable[[], None]:
    def bundle() -> dict[str, str]:
        return {"text/html": bar.html(), "text/plain": bar.line()}

    output = sys.modules["IPython"].display.display(bundle(), raw=True, display_id=True)
    return lambda: output.update(bundle(), raw=True)


def _terminal_painter(bar: Bar) -> Callable[[], None]:
    def draw() -> None:
        if sys.stderr.isatty():
            sys.stderr.write(f"\r{bar.line()}\x1b[K")
        elif bar.outcome:  # A log gets the last state only.
            sys.stderr.write(bar.line())
        print(end="\n" if bar.outcome else "", file=sys.stderr, flush=True)

    return draw
