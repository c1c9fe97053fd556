"""Runs the checks of one part in a child process, and in a new one after a crash or an error."""

import contextlib
import fnmatch
import importlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from typing import Self

from tensoryard.check.results import START, CheckOptions, Fault, Finding, Row, Status
from tensoryard.errors import Error, first_line

_EXIT_SECONDS = 10.0


def run_part(part: str, options: CheckOptions) -> Iterator[Row]:
    """Yields each row as its check ends."""
    done: set[str] = set()
    waiting = [START]
    while waiting:
        with _Child(part, options, done) as child:
            start = child.next_row(START)
            if not done or not child.usable:
                yield start
            waiting = child.waiting
            while waiting and child.usable:
                done.add(name := waiting.pop(0))
                yield child.next_row(name)


class _Child:
    """The parent's end of a process that runs the checks which are not `done`.

    Attributes:
        waiting: The names of those checks, in order, once the part has started.
        usable: False after an error, which may have broken CUDA's context or the executor.
    """

    def __init__(self, part: str, options: CheckOptions, done: Collection[str]) -> None:
        self.waiting: list[str] = []
        self.usable = True
        self._part, self._timeout = part, options.timeout
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(part, options, done, theirs))
        with theirs:
            self._process.start()

    def next_row(self, name: str) -> Row:
        started = time.monotonic()
        message = self._receive()
        if isinstance(message, list):
            self.waiting, message = message, self._receive()
        if isinstance(message, str):
            self.usable, message = False, Finding(message, status=Status.FAIL)
        assert isinstance(message, Finding)
        return Row(self._part, name, time.monotonic() - started, message)

    def _receive(self) -> object:
        if not self._pipe.poll(self._timeout):
            self._process.kill()
            return f"It did not end in {self._timeout:g} s. --timeout allows more."
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join(_EXIT_SECONDS)
            code = self._process.exitcode or 0
            return f"The process died: {signal.strsignal(-code) if code < 0 else f'exit {code}'}."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()


def _work(part: str, options: CheckOptions, done: Collection[str], pipe: Connection) -> None:
    """Sends the names, and then a finding for the start and for each. An error is sent as text."""
    os.dup2(2, 1)  # Standard output is the table's, or the JSON's.
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            with importlib.import_module(f"tensoryard.check.{part}").open_checks(options) as checks:
                names = [n for n in checks.by_name if n not in done and _is_chosen(n, options.only)]
                pipe.send(names)
                pipe.send(checks.start)
                for name in names:
                    try:
                        pipe.send(checks.by_name[name]())
                    except Fault as fault:
                        pipe.send(Finding(str(fault), status=Status.FAIL))
        except (Error, Fault) as error:
            pipe.send(" ".join(str(error).split()))
        except Exception as error:
            traceback.print_exc()
            pipe.send(f"{type(error).__name__}: {first_line(error)}")


def _is_chosen(name: str, patterns: Collection[str]) -> bool:
    return not patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
