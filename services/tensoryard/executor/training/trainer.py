"""One trainer: its tensors on the devices, and the steps that change them."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from blake3 import blake3

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.api.executor.v1.program_pb2 import TensorSpec, Timings, Weight
from tensoryard.errors import Aborted, NotFound, Reason
from tensoryard.executor import metrics
from tensoryard.executor.compiler import executable
from tensoryard.executor.compiler.cache import Executables
from tensoryard.executor.compiler.executable import Executable
from tensoryard.executor.devices import arrays
from tensoryard.executor.devices.layout import Layout, shard_bytes
from tensoryard.executor.profiling import capture
from tensoryard.executor.recent import Recent
from tensoryard.executor.state.budget import Residency
from tensoryard.executor.training import names, optimizers
from tensoryard.executor.training.optimizers import Rule
from tensoryard.executor.training.steps import Plan, Step
from tensoryard.rpc.call import Call

_MAX_STEPS = 64


@dataclass(frozen=True)
class Outcome:
    """What a step returned. The last is kept, for a repeat of its call."""

    request_id: str
    outputs: list[tuple[TensorSpec, jax.Array]]
    optimized: bool
    gradient_norm: float | None


class Trainer:
    """Hold `lock` for any use.

    Attributes:
        record: All of its state that is no tensor, with the name and time of its last snapshot.
        tensors: Its parameters and buffers, by name.
        unsaved: Whether it has trained since it was created or last saved.
    """

    def __init__(
        self, model: Sequence[pb.StateTensor], record: pb.Snapshot, layout: Layout, pool: Residency
    ) -> None:
        self.lock, self.used_at = threading.Lock(), time.monotonic()
        self.record, self.layout, self._residency = record, layout, pool
        self.tensors = {tensor.weight.name: tensor.weight for tensor in model}
        self._aliases = {tensor.weight.name: tensor.aliases for tensor in model}
        self.steps = Recent[Step](_MAX_STEPS)
        self.sequence, self.unsaved = 0, False
        self._state: dict[str, jax.Array] = {}
        self._last: Outcome | None = None
        self._pinned_bytes = 0

    @property
    def progress(self) -> pb.Progress:
        return pb.Progress(sequence=self.sequence, step=self.record.step)

    @property
    def intact(self) -> bool:
        """False after a run broke off, when the memory that it was given is gone."""
        return not any(array.is_deleted() for array in self._state.values())

    def add(self, wanted: Sequence[str], make: Callable[[Weight], jax.Array], call: Call) -> None:
        """Brings tensors to the devices, within the budget."""
        weights = [names.describe(name, self.tensors) for name in wanted]
        sizes = [shard_bytes(self.layout.weight(weight)) for weight in weights]
        self._residency.pin(sum(sizes), call)
        self._pinned_bytes += sum(sizes)
        try:
            for weight in weights:
                call.check()
                self._state[weight.name] = self._residency.allocating(partial(make, weight))
        except BaseException:
            for name in wanted:
                self._state.pop(name, None)
            self._residency.unpin(sum(sizes))
            self._pinned_bytes -= sum(sizes)
            raise

    def free(self) -> None:
        self._state, self._last = {}, None
        self._residency.unpin(self._pinned_bytes)
        self._pinned_bytes = 0

    def listing(self) -> Iterator[pb.StateTensor]:
        for name in self._state:
            spec = names.describe(name, self.tensors).spec
            yield pb.StateTensor(
                weight=Weight(name=name, spec=spec), aliases=self._aliases.get(name)
            )

    def read(self, name: str) -> memoryview:
        return arrays.to_bytes(self.layout.fetch(self._state[name]))

    def repeated(self, request: pb.RunStepRequest) -> Outcome | None:
        """The outcome of `request` if it has been applied. Raises unless it is that or the next."""
        last = self._last
        if request.sequence == self.sequence:
            return None
        if last and request.request_id and request.request_id == last.request_id:
            return last
        raise Aborted(
            Reason.OUT_OF_SEQUENCE,
            f"The call has sequence {request.sequence}, and the trainer is at {self.sequence}. "
            "Make one call at a time, with the sequence from the last reply.",
            {"sequence": self.sequence, "step": self.record.step},
        )

    def run(
        self,
        request: pb.RunStepRequest,
        specs: Sequence[TensorSpec],
        inputs: Iterable[Any],
        executables: Executables,
        call: Call,
        timings: Timings,
    ) -> Outcome:
        step, record = self.steps.get(request.step_id), self.record
        if step is None:
            raise NotFound(Reason.PROGRAM_NOT_FOUND, "The trainer lacks this step. Call LoadStep.")
        optimizes = bool(step.trained) and record.accumulated + 1 >= step.message.accumulate
        rules = [Rule.of(record.optimizer, group) for group in request.groups]
        plan = step.plan(rules if optimizes else None, record.pending)
        key = plan.key, *[(spec.dtype, *spec.shape) for spec in specs]
        compiled = executables.get(
            key, self.layout, lambda: step.compile(plan, specs), call, timings
        )
        if new := [name for name in plan.written if name not in self._state]:
            self.add(new, lambda weight: self.layout.zeros(self.layout.weight(weight)), call)

        rows = self._rows(step, plan, request.groups)
        outputs, norm = self._execute(step, plan, compiled, (list(inputs), rows), call, timings)
        self._count(step, plan)
        self._last = Outcome(
            request.request_id,
            list(zip(compiled.outputs, map(self.layout.local, outputs), strict=True)),
            optimizes,
            None if norm is None else float(self.layout.fetch(norm)),
        )
        return self._last

    def _execute(
        self,
        step: Step,
        plan: Plan,
        compiled: Executable,
        given: tuple[list[Any], Any],
        call: Call,
        timings: Timings,
    ) -> tuple[list[jax.Array], Any]:
        (inputs, rows), state = given, self._state
        drawn = blake3(f"{self.record.seed} {self.record.step}".encode()).digest(8)
        seed = executable.seed_words(int.from_bytes(drawn))
        working_bytes = compiled.working_bytes - self.layout.in_place_bytes(inputs)
        with (
            self._residency.holding(step.constants, working_bytes, call, timings) as fixed,
            capture.step(call, "TrainStep" if step.trained else "Execute", compiled),
        ):
            call.check()
            began = time.perf_counter()
            written, read = ([state[name] for name in part] for part in (plan.written, plan.read))
            attempt = partial(compiled.attempt, written, read, fixed, inputs, seed, rows)
            result, error = self._residency.allocating(attempt, repeatable=lambda: self.intact)
            timings.run_seconds = time.perf_counter() - began
        metrics.RUN_SECONDS.observe(timings.run_seconds)
        state.update(zip(plan.written, result[0], strict=True))
        if error:
            raise error
        return result[1], result[2]

    def _rows(self, step: Step, plan: Plan, groups: Sequence[pb.ParameterGroup]) -> Any:
        rows = np.zeros((len(plan.rules), optimizers.ROW_LENGTH), step.row_type)
        known: dict[tuple[int, int], list[float]] = {}
        for row, name, rule in zip(rows, plan.gradients, plan.rules, strict=False):
            group, updates = key = step.message.groups[name], self.record.updates.get(name, 0)
            row[:] = known.get(key) or known.setdefault(key, rule.row(groups[group], updates))
        return rows

    def _count(self, step: Step, plan: Plan) -> None:
        record = self.record
        self.sequence += 1
        self.unsaved |= bool(plan.written)
        if not step.trained:
            return
        metrics.TRAINING_STEPS.inc()
        record.step += 1
        record.accumulated = 0 if plan.rules else record.accumulated + 1
        record.pending[:] = [] if plan.rules else sorted(step.trained.union(record.pending))
        for name, rule in zip(plan.gradients, plan.rules, strict=False):
            record.updates[name] += bool(rule.slots)
