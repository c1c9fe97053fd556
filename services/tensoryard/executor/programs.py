"""Programs: checked, stored, compiled for each shape, and run when the device has room."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from blake3 import blake3

from tensoryard.api.executor.v1.program_pb2 import Program, TensorSpec, Timings
from tensoryard.errors import InvalidArgument, NotFound, Reason
from tensoryard.executor import metrics
from tensoryard.executor.compiler import executable, interpreter
from tensoryard.executor.compiler.cache import Executables, graph_digest
from tensoryard.executor.compiler.executable import Executable
from tensoryard.executor.devices.hardware import Hardware
from tensoryard.executor.devices.layout import Layout
from tensoryard.executor.profiling import capture
from tensoryard.executor.recent import Recent
from tensoryard.executor.state.budget import MAX_RESIDENT, Residency, Tenant
from tensoryard.executor.state.weights import Weights
from tensoryard.executor.workers import Workers
from tensoryard.program import specialize, tensors, validate
from tensoryard.rpc.call import Call
from tensoryard.store.cache import DiskCache

_RUNS_AT_ONCE = 4
# A run this short stays on its RPC's thread: handing it to a worker would cost as much again.
_BRIEF_SECONDS = 0.002


@dataclass(frozen=True)
class Loaded:
    """A program that has passed the checks. `graph` is its digest without its weights' values."""

    program: Program
    graph: str
    tenant: Tenant

    @property
    def layout(self) -> Layout:
        return self.tenant.layout


class Programs:
    """Each method adds the time that it spends to the `timings` of its call."""

    def __init__(
        self,
        cache: DiskCache,
        weights: Weights,
        executables: Executables,
        residency: Residency,
        hardware: Hardware,
    ) -> None:
        self._cache, self._weights, self._executables = cache, weights, executables
        self._residency, self._hardware = residency, hardware
        self._runners = Workers[list[jax.Array]]("run", _RUNS_AT_ONCE)
        self._loaded = Recent[Loaded](MAX_RESIDENT)

    def load(
        self, program: Program, specs: Sequence[TensorSpec] | None, call: Call, timings: Timings
    ) -> str:
        """Checks and stores a program, and returns its id.

        Unless `specs` is None, readies it for such inputs, or with none, for those it declares.
        """
        data = program.SerializeToString(deterministic=True)
        program_id = blake3(data).hexdigest()
        key = call.principal, program_id
        loaded = self._loaded.get(key) or self.check(call.principal, program)
        if loaded.tenant.arrays is None:
            self._weights.check_stored(call.principal, program.weights)
        if specs is not None:
            compiled = self.compile(loaded, specs or declared(program), call, timings)
            self._residency.check_fits(loaded.tenant, compiled.working_bytes)
            loaded = self._loaded.add(key, loaded)
            with self._residency.holding(loaded.tenant, 0, call, timings):
                pass
        self._loaded.add(key, loaded)
        path = self._cache.path(call.principal, "programs", program_id)
        if not self._cache.touch(path):
            self._cache.write(path, data)
        return program_id

    def check(self, principal: str, program: Program) -> Loaded:
        validate.check_program(program, interpreter.OPS)
        tenant = Tenant(principal, program.weights, self._hardware.layout(program.mesh))
        return Loaded(program, graph_digest(program), tenant)

    def get(self, principal: str, program_id: str) -> Loaded:
        if loaded := self._loaded.get((principal, program_id)):
            return loaded
        path = self._cache.path(principal, "programs", program_id)
        if (data := self._cache.read(path)) is not None:
            if blake3(data).hexdigest() == program_id:
                loaded = self.check(principal, Program.FromString(data))
                return self._loaded.add((principal, program_id), loaded)
            self._cache.remove(path)
        raise NotFound(
            Reason.PROGRAM_NOT_FOUND, f"You have no program {program_id}. Send it with LoadProgram."
        )

    def compile(
        self, loaded: Loaded, specs: Sequence[TensorSpec], call: Call, timings: Timings
    ) -> Executable:
        def build() -> Executable:
            return executable.compile_program(self._fitting(loaded, specs), loaded.layout)

        key = loaded.graph, *[(spec.dtype, *spec.shape) for spec in specs]
        return self._executables.get(key, loaded.layout, build, call, timings)

    def run(
        self,
        loaded: Loaded,
        compiled: Executable,
        inputs: Iterable[Any],
        seed: int,
        call: Call,
        timings: Timings,
    ) -> list[jax.Array]:
        """The outputs, on the first device."""
        tenant, inputs, words = loaded.tenant, list(inputs), executable.seed_words(seed)
        working_bytes = compiled.working_bytes - tenant.layout.in_place_bytes(inputs)

        def run_entered() -> list[jax.Array]:
            with capture.step(call, "Execute", compiled):
                began = time.perf_counter()
                outputs = self._residency.allocating(
                    lambda: compiled.run(tenant.arrays, inputs, words)
                )
                timings.run_seconds = compiled.run_seconds = time.perf_counter() - began
            metrics.RUN_SECONDS.observe(timings.run_seconds)
            return list(map(tenant.layout.local, outputs))

        def work() -> list[jax.Array]:
            timings.queue_seconds += time.perf_counter() - asked
            with self._residency.holding(tenant, working_bytes, call, timings):
                return run_entered()

        brief = compiled.run_seconds < _BRIEF_SECONDS
        if brief and self._residency.try_enter(tenant, working_bytes):
            try:
                return run_entered()
            finally:
                self._residency.leave(tenant, working_bytes)
        asked = time.perf_counter()
        return self._runners.run(work, call)

    def stablehlo(self, loaded: Loaded, specs: Sequence[TensorSpec], call: Call) -> str:
        specs = specs or declared(loaded.program)
        text: str = self._executables.workers.run(
            lambda: executable.stablehlo(self._fitting(loaded, specs), loaded.layout), call
        )
        return text

    def close(self) -> None:
        self._runners.close()

    def _fitting(self, loaded: Loaded, specs: Sequence[TensorSpec]) -> Program:
        """As `static`, and refuses what plainly cannot fit, before any time goes to compiling."""
        program = static(loaded.program, specs)
        results = [spec for node in validate.all_nodes(program.nodes) for spec in node.results]
        largest = max(map(tensors.size_bytes, [*specs, *results]), default=0)
        self._residency.check_fits(loaded.tenant, largest // loaded.layout.size)
        return program


def static(program: Program, specs: Sequence[TensorSpec]) -> Program:
    """A checked program, for inputs of `specs`. Raises if it does not take them."""
    if len(specs) != len(program.inputs):
        raise InvalidArgument(
            Reason.BAD_REQUEST,
            f"The program takes {len(program.inputs)} inputs, and the call has {len(specs)}. "
            "Send one for each of Program.inputs.",
        )
    if specialize.is_dynamic(program):
        for spec in specs:
            validate.check_spec(spec, "an input")
        program = specialize.specialize(program, specs)
        validate.check_program(program, interpreter.OPS)
    for spec, expected in zip(specs, program.inputs, strict=True):
        if (spec.dtype, spec.shape) != (expected.spec.dtype, expected.spec.shape):
            raise InvalidArgument(
                Reason.BAD_REQUEST,
                f"Input {expected.name!r} must be {tensors.describe(expected.spec)}. "
                "Load another program for another type or shape.",
            )
    return program


def declared(program: Program) -> list[TensorSpec]:
    return [item.spec for item in program.inputs]
