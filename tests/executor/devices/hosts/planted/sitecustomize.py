"""Python runs this in each host of a test's slice, to give CPUs the ways of other hardware.

PROCESS_INDEX is what JAX takes the host for, as a TPU's wiring would decide. While the file FAULT
exists, its word says what becomes of the host's start in JAX, or of its next run.
"""

import os
import threading
import time
from pathlib import Path

import jax
from jax._src import distributed

FAULT = Path(os.environ["FAULT"])
initialize, call = jax.distributed.initialize, jax.stages.Compiled.__call__


def take_fault():
    if not FAULT.exists():
        return ""
    word = FAULT.read_text()
    FAULT.unlink()
    return word


def initialize_in_order(*arguments, **options):
    match take_fault():
        case "hang":
            threading.Event().wait()
        case "alone":
            return
    initialize(*arguments, **options)
    distributed.global_state.process_id = int(os.environ["PROCESS_INDEX"])


def call_with_fault(self, *arguments):
    match take_fault():
        case "hang":
            threading.Event().wait()
        case "hold":
            while take_fault() != "release":
                time.sleep(0.01)
        case "fail-before":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: planted")
        case "fail-after":
            jax.block_until_ready(call(self, *arguments))
            raise jax.errors.JaxRuntimeError("INTERNAL: planted")
        case "fail-for-good":
            FAULT.write_text("fail-for-good")
            raise jax.errors.JaxRuntimeError("INTERNAL: planted")
    return call(self, *arguments)


jax.distributed.initialize, jax.stages.Compiled.__call__ = initialize_in_order, call_with_fault
