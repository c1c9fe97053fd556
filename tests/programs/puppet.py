"""A workload that runs the Python its test sends it. It imports torch only if told to."""

import ast
import ctypes
import json
import random
import sys
import threading
import time

from tensoryard import Error, memory
from tensoryard.memory import native
from tensoryard.memory.workload import WORKLOAD

blocks = []
progress = {"steps": 0, "damaged": False}
proceed = threading.Event()


def fill(tag, size, device=native.HOST, backup=None):
    """The stand-in's device memory can be written directly, like the host's."""
    address = native.allocate(WORKLOAD.define(tag, backup, None).name, device, size)
    pattern = random.Random(address).randbytes(4096) * (size // 4096)
    ctypes.memmove(address, pattern, size)
    blocks.append((address, pattern))


def intact():
    with memory.lease(timeout=30):
        return all(ctypes.string_at(address, len(data)) == data for address, data in blocks)


def in_background(work):
    threading.Thread(target=work, daemon=True).start()


def loop(seconds=0.002):
    def steps():
        while True:
            with memory.lease():
                progress["damaged"] |= not intact()
                time.sleep(seconds)
                progress["steps"] += 1

    in_background(steps)


def hold():
    """Keeps a lease until `proceed` is set."""
    taken = threading.Event()

    def holder():
        with memory.lease():
            taken.set()
            proceed.wait()

    in_background(holder)
    taken.wait()


def block():
    """For a callback: says that it has been reached, and waits until `proceed` is set."""
    print('"blocked"', flush=True)
    proceed.wait()


for line in sys.stdin:
    *statements, last = ast.parse(json.loads(line)).body
    try:
        if not isinstance(last, ast.Expr):
            statements, last = [*statements, last], ast.parse("None").body[0]
        exec(compile(ast.Module(statements, []), "<test>", "exec"))
        result = eval(compile(ast.Expression(last.value), "<test>", "eval"))
    except Error as error:
        result = {"reason": error.reason}
    print(json.dumps(result, default=lambda _: None), flush=True)
