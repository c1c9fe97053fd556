"""Tensoryard and torch-memory-saver behind one face, each measured in a process of its own."""

import json
import os
import subprocess
import sys

SAVERS = ("tensoryard", "torch-memory-saver, retaining", "torch-memory-saver")


def open_saver(name):
    """Returns `region(tag, readonly)`, `pause(tag)` and `resume(tag)`, with pinned backups."""
    if name.startswith("tensoryard"):
        from tensoryard import memory

        return (
            lambda tag, readonly=False: memory.region(tag, readonly=readonly),
            memory.pause,
            memory.resume,
        )

    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    saver.retain_cpu_backup = "retaining" in name
    return (
        lambda tag, readonly=False: saver.region(tag, enable_cpu_backup=True),
        saver.pause,
        saver.resume,
    )


def in_child(module, *arguments, timeout=None):
    """Runs a benchmark's module with arguments, and returns what it passed to `reply`."""
    command = [sys.executable, "-m", module, *arguments]
    return json.loads(subprocess.check_output(command, timeout=timeout).splitlines()[-1])


def reply(figures):
    print(json.dumps(figures), flush=True)
    os._exit(0)  # torch-memory-saver can fail at exit, which is not what is being measured.
