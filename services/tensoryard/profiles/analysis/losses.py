"""Signs in a file's own events that the profiler lost some of what ran."""

import re

import numpy as np
from numpy.typing import NDArray

from tensoryard.profiles.analysis.events import Events, Kind

_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch")
_BEGIN_CAPTURE, _END_CAPTURE = re.compile("StreamBeginCapture"), re.compile("StreamEndCapture")


def launches_work(events: Events) -> bool:
    return bool(len(_calls(events, re.compile("Launch"))))


def lost_launches(events: Events) -> tuple[int, int]:
    """How many of the host's launches have no work on a device, and how many there are.

    PyTorch stops recording the device when its buffers fill, and writes a file that looks whole.
    """
    launches = _calls(events, _LAUNCH)
    ran = np.zeros(len(events.kind), bool)
    ran[events.launch[events.launch >= 0]] = True
    if not ran[launches].any():  # This tracer does not tie kernels to launches.
        return 0, len(launches)
    # A runtime's call and the driver's call inside it are one launch.
    inner = launches[np.isin(events.parent[launches], launches)]
    ran[events.parent[inner[ran[inner]]]] = True
    launches = np.setdiff1d(launches, inner)

    # While a graph is captured, a launch runs nothing.
    times = events.start[launches]
    begun, ended = (
        np.searchsorted(np.sort(events.start[_calls(events, call)]), times, side="right")
        for call in (_BEGIN_CAPTURE, _END_CAPTURE)
    )
    return int((~ran[launches] & (begun <= ended)).sum()), len(launches)


def _calls(events: Events, name: re.Pattern[str]) -> NDArray[np.intp]:
    """The rows of the calls into a device's runtime that have this in their name."""
    rows = np.flatnonzero(events.kind == Kind.RUNTIME)
    codes = np.unique(events.name[rows]).tolist()
    wanted = [code for code in codes if name.search(events.labels.names[code])]
    return rows[np.isin(events.name[rows], wanted)]
