"""Programs: checked, stored, compiled for each shape, and run when the device has room."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from blake3 import blake3
from cachetools import LRUCache

from tensoryard.api.executor.v1.program_pb2 import Program, TensorSpec, Timings
from tensoryard.errors import InvalidArgument, NotFound, Reason
from tensoryard.executor.compiler import executable, interpreter
from tensoryard.executor.compiler.cache import graph_digest
from tensoryard.executor.compiler.executable import Executable
from tensoryard.executor.devices.hardware import Hardware
from tensoryard.executor.devices.layout import Layout
from tensoryard.executor.runner import Runner
from tensoryard.executor.state.budget import MAX_RESIDENT, Tenant
from tensoryard.executor.state.weights import Weights
from tensoryard.program import specialize, tensors, validate
from tensoryard.rpc.call import Call
from tensoryard.store.cache import DiskCache


@dataclass(frozen=True)
class LoadedProgram:
    """A program that has passed the checks. `graph` is its digest without its weights' values."""

    program: Program
    graph: str
    tenant: Tenant

    @property
    def layout(self) -> Layout:
        return self.tenant.layout


class Programs:
    """The programs that clients have loaded, for the servicers to compile and run."""

    def __init__(
        self, cache: DiskCache, weights: Weights, runner: Runner, hardware: Hardware
    ) -> None:
        self._cache, self._weights, self._hardware = cache, weights, hardware
        self._runner, self._budget = runner, runner.budget
        self._lock = threading.Lock()
        self._loaded = LRUCache[tuple[str, str], LoadedProgram](MAX_RESIDENT)

    def load(
        self, program: Program, specs: Sequence[TensorSpec] | None, call: Call, timings: Timings
    ) -> str:
        """Checks and stores a program, and returns its id.

        Unless `specs` is None, readies it for such inputs, or with none, for those it declares.
        """
        data = program.SerializeToString(deterministic=True)
        program_id = blake3(data).hexdigest()
        key = call.principal, program_id
        loaded = self._in_memory(key) or self.check(call.principal, program)
        if loaded.tenant.arrays is None:
            self._weights.check_stored(call.principal, program.weights)
        if specs is not None:
            compiled = self.compile(loaded, specs or declared(program), call, timings)
            self._budget.check_fits(loaded.tenant, compiled.working_bytes)
            loaded = self._remember(key, loaded)
            with self._budget.holding(loaded.tenant, 0, call, timings):
                pass
        self._remember(key, loaded)
        path = self._cache.path(call.principal, "programs", program_id)
        if not self._cache.touch(path):
            self._cache.write(path, data)
        return program_id

    def check(self, principal: str, program: Program) -> LoadedProgram:
        validate.check_program(program, interpreter.OPS)
        tenant = Tenant(principal, program.weights, self._hardware.layout(program.mesh))
        return LoadedProgram(program, graph_digest(program), tenant)

    def get(self, principal: str, program_id: str) -> LoadedProgram:
        if loaded := self._in_memory((principal, program_id)):
            return loaded
        path = self._cache.path(principal, "programs", program_id)
        if (data := self._cache.read(path)) is not None:
            if blake3(data).hexdigest() == program_id:
                loaded = self.check(principal, Program.FromString(data))
                return self._remember((principal, program_id), loaded)
            self._cache.remove(path)
        raise NotFound(
            Reason.PROGRAM_NOT_FOUND, f"You have no program {program_id}. Send it with LoadProgram."
        )

    def compile(
        self,
        loaded: LoadedProgram,
        specs: Sequence[TensorSpec],
        call: Call,
        timings: Timings,
        must_fit: bool = True,
    ) -> Executable:
        def build() -> Executable:
            program = self._fitting(loaded, specs) if must_fit else static(loaded.program, specs)
            return executable.compile_program(program, loaded.layout)

        return self._runner.compile(loaded.graph, specs, loaded.layout, build, call, timings)

    def run(
        self,
        loaded: LoadedProgram,
        specs: Sequence[TensorSpec],
        inputs: Iterable[Any],
        seed: int,
        call: Call,
        timings: Timings,
    ) -> Iterable[tuple[TensorSpec, jax.Array]]:
        """The outputs, on the first device."""
        compiled = self.compile(loaded, specs, call, timings)
        given = list(inputs), executable.seed_words(seed)
        outputs, error = self._runner.run("Execute", compiled, loaded.tenant, given, call, timings)
        if error:
            raise error
        return zip(compiled.outputs, map(loaded.layout.local, outputs), strict=True)

    def stablehlo(self, loaded: LoadedProgram, specs: Sequence[TensorSpec], call: Call) -> str:
        specs = specs or declared(loaded.program)
        text: str = self._runner.compilers.run(
            lambda _: executable.stablehlo(self._fitting(loaded, specs), loaded.layout), call
        )
        return text

    def _in_memory(self, key: tuple[str, str]) -> LoadedProgram | None:
        with self._lock:
            return self._loaded.get(key)

    def _remember(self, key: tuple[str, str], loaded: LoadedProgram) -> LoadedProgram:
        """Returns `loaded`, or the one that another thread added first."""
        with self._lock:
            return self._loaded.setdefault(key, loaded)

    def _fitting(self, loaded: LoadedProgram, specs: Sequence[TensorSpec]) -> Program:
        """As `static`, and refuses what plainly cannot fit, before any time goes to compiling."""
        program = static(loaded.program, specs)
        results = [spec for node in validate.all_nodes(program.nodes) for spec in node.results]
        largest = max(map(tensors.size_bytes, [*specs, *results]), default=0)
        self._budget.check_fits(loaded.tenant, largest // loaded.layout.size)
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
