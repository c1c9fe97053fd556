"""The private JAX names that captures use.

The public `stop_trace` writes the unfiltered trace to disk, converts it to JSON as well, and
leaves the profiler unusable if either fails.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxlib._profiler import ProfilerSession  # type: ignore[import-not-found]


def start_profiler() -> Callable[[], bytes]:
    """Returns the function that stops it and gives a serialized XSpace."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    stop: Callable[[], bytes] = ProfilerSession(options).stop
    return stop


def hlo_module(compiled: Any) -> bytes:
    """The optimized HLO of a `jax.stages.Compiled`, serialized."""
    return bytes(compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto())
