"""`Generate`: drives `generation_loop` in short bursts, and streams what each has made."""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterator

import numpy as np

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest, GenerateResponse
from tensoryard.api.executor.v1.program_pb2 import Timings
from tensoryard.executor import metrics
from tensoryard.executor.compiler.cache import Executables
from tensoryard.executor.compiler.executable import Executable
from tensoryard.executor.devices.layout import shard_bytes
from tensoryard.executor.generation import loop as generation_loop
from tensoryard.executor.generation.loop import MAX_BURST, Rows, Shape
from tensoryard.executor.profiling import capture
from tensoryard.executor.programs import Loaded, Programs
from tensoryard.executor.recent import Recent
from tensoryard.executor.state.budget import MAX_RESIDENT, Residency, Tenant
from tensoryard.program import decoding, validate
from tensoryard.rpc.call import Call

MAX_TOKENS = 2**24  # rows times slots
MAX_VOCABULARY = 2**24
# Long enough to hide the few milliseconds that each costs, and short enough to read along.
_BURST_SECONDS = 0.2


class GenerationServicer:
    def __init__(self, programs: Programs, executables: Executables, residency: Residency) -> None:
        self._programs, self._executables, self._residency = programs, executables, residency
        self._tenants = Recent[Tenant](MAX_RESIDENT)

    def Generate(self, request: GenerateRequest, call: Call) -> Iterator[GenerateResponse]:
        decoding.check_request(request)
        ids = request.prefill_program_id, request.decode_program_id
        prefill, decode = (self._programs.get(call.principal, one) for one in ids)
        shape, layout = _check_pair(prefill, decode, request), decode.layout
        # One claim for both: a call that held one and waited for the other could wait for ever.
        tenant = self._tenants.get((call.principal, ids)) or self._tenants.add(
            (call.principal, ids),
            Tenant(call.principal, [*prefill.program.weights, *decode.program.weights], layout),
        )
        cache = generation_loop.cache_of(decode.program, layout)
        self._residency.check_fits(tenant, sum(map(shard_bytes, cache)))
        rows = Rows.of(request, shape)

        def compiled(build: Callable[..., Executable], loaded: Loaded) -> Executable:
            work = functools.partial(build, loaded.program, layout, rows)
            key = build.__name__, loaded.graph
            return self._executables.get(key, layout, work, call, Timings())

        start = compiled(generation_loop.compile_start, decode)
        reading = compiled(generation_loop.compile_advance, prefill)
        writing = compiled(generation_loop.compile_advance, decode)
        working_bytes = max(one.working_bytes for one in (start, reading, writing))
        chunks, left = math.ceil(rows.length / shape.chunk), request.max_new_tokens
        with self._residency.holding(tenant, working_bytes, call, Timings()) as weights:
            with capture.step(call, "Allocate", start):
                state = start.run(rows)
            split, steps = len(prefill.program.weights), 1
            while left:
                call.check()
                loop, own = (reading, weights[:split]) if chunks else (writing, weights[split:])
                with capture.step(call, "Prefill" if chunks else "Decode", loop):
                    began = time.perf_counter()
                    (state, report), error = loop.attempt(own, state, np.int64(steps))
                seconds = time.perf_counter() - began
                metrics.RUN_SECONDS.observe(seconds)
                tokens, ended = generation_loop.read_report(layout.fetch(report))
                if len(tokens):
                    yield GenerateResponse(token_ids=tokens.reshape(-1).tolist())
                if error:
                    raise error
                left = 0 if ended else left - len(tokens)
                if chunks:
                    chunks -= 1
                else:
                    steps = min(math.ceil(steps * _BURST_SECONDS / seconds), MAX_BURST, left)


def _check_pair(prefill: Loaded, decode: Loaded, request: GenerateRequest) -> Shape:
    """The prefill program's shape, if both programs suit each other and the request."""
    shape, other = (generation_loop.shape_of(loaded.program) for loaded in (prefill, decode))
    caches = (generation_loop.cache_of(one.program, one.layout) for one in (prefill, decode))
    if (
        other != shape._replace(chunk=1)
        or prefill.layout is not decode.layout
        or operator.ne(*caches)
    ):
        raise validate.malformed(
            "the prefill and decode programs differ in their batch, cache, vocabulary or mesh, or "
            "the decode program takes more than one token"
        )
    validate.check_count(range(shape.batch * shape.slots), MAX_TOKENS, "slots in all rows")
    validate.check_count(range(shape.vocabulary), MAX_VOCABULARY, "tokens in the vocabulary")
    needed = len(request.prompts[0].token_ids) + request.max_new_tokens
    if len(request.prompts) != shape.batch or needed > shape.slots:
        raise decoding.refusal(
            f"The call has {len(request.prompts)} prompts and needs {needed} slots for each, and "
            f"the program has {shape.slots} slots for each of {shape.batch}. Load one that fits"
        )
    return shape
