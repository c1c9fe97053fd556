"""Runs XProf's own pages over a trace, for `tensoryard profile view`."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensoryard.errors import FailedPrecondition, Reason
from tensoryard.profiles.jobs.environment import XPROF_ENVIRONMENT


@contextmanager
def serving(
    hosts: Iterable[tuple[str, bytes]], port: int
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """The URL and the process of a server for these files' names and XSpaces."""
    with tempfile.TemporaryDirectory(prefix="tensoryard-view-") as name:
        run = Path(name, "plugins", "profile", "trace")
        run.mkdir(parents=True)
        for index, (file_name, xspace) in enumerate(hosts):
            label = re.sub(r"[^A-Za-z0-9]+", "_", re.sub(r"\.(xplane|pt|json).*", "", file_name))
            (run / f"{index}_{label[-60:]}.xplane.pb").write_bytes(xspace)
        log = Path(name, "log")
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "tensoryard.profiles.ui", name, str(port)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | XPROF_ENVIRONMENT,
            ) as process,
        ):
            assert process.stdout is not None
            if not (bound := process.stdout.readline().strip()).isdigit():
                cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise FailedPrecondition(
                    Reason.BAD_CONFIGURATION,
                    f"XProf did not start: {cause}. If the port is taken, give another --port.",
                )
            try:
                yield f"http://127.0.0.1:{bound.decode()}/", process
            finally:
                process.kill()
                process.wait()
