"""Any order of allocating, freeing, writing, pausing, resuming and failing keeps every byte."""

import uuid

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import tensoryard
from tensoryard import memory
from tests.fake_cuda import control
from tests.memory.tensors import noise, same, tagged

pytestmark = pytest.mark.slow

OPTIONS = [
    {"backup": "host"},
    {"backup": "disk"},
    {"backup": "none"},
    {"backup": "pageable", "readonly": True},
]
slots = st.integers(0, len(OPTIONS) - 1)
# 0 is no fault. On the stand-in, a number is the driver call that fails.
faults = st.sampled_from([0, 0, "callback"]) | st.integers(1, 30)


class Memory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.names = [f"tag-{uuid.uuid4().hex[:8]}" for _ in OPTIONS]
        self.tensors = [[] for _ in OPTIONS]
        self.paused = set()
        for name, options in zip(self.names, OPTIONS, strict=True):
            memory.adopt([], name, **options)

    def teardown(self):
        memory.resume(*self.names)

    @rule(slot=slots, size=st.sampled_from([4, 70_000, 1_100_000]))
    def allocate(self, slot, size):
        if slot not in self.paused:
            self.tensors[slot].append(tagged(self.names[slot], size, **OPTIONS[slot]))

    @rule(slot=slots)
    def free(self, slot):
        del self.tensors[slot][:1]

    @rule(slot=slots)
    def write(self, slot):
        for tensor, expected in self.tensors[slot] if slot not in self.paused else ():
            tensor.copy_(expected.copy_(noise(expected.nbytes)))

    @precondition(lambda self: any(self.tensors))
    @rule(pausing=st.booleans(), chosen=st.sets(slots, min_size=1), fault=faults)
    def change(self, pausing, chosen, fault):
        names = [self.names[slot] for slot in chosen]
        call, hook = (
            (memory.pause, memory.on_pause) if pausing else (memory.resume, memory.on_resume)
        )
        remove = hook(lambda: 1 / (fault != "callback"), *names)
        try:
            if isinstance(fault, int) and fault and control.is_active():
                with control.failing(fault):
                    call(*names)
            else:
                call(*names)
        except tensoryard.Error:
            assert fault
            return
        finally:
            remove()
        self.paused = self.paused | chosen if pausing else self.paused - chosen
        for slot in self.paused:
            for _, expected in self.tensors[slot] if OPTIONS[slot]["backup"] == "none" else ():
                expected.zero_()

    @invariant()
    def contents_and_states_match_the_model(self):
        stats = memory.stats()
        for slot, name in enumerate(self.names):
            assert stats[name].paused == (slot in self.paused)
            assert (
                stats[name].resident_bytes if stats[name].paused else stats[name].paused_bytes
            ) == 0
            for tensor, expected in self.tensors[slot]:
                if slot not in self.paused:
                    assert same(tensor, expected)
                elif OPTIONS[slot]["backup"] != "none":
                    assert torch.equal(memory.read_backup(tensor), expected)


TestMemory = Memory.TestCase
TestMemory.settings = settings(
    max_examples=25, stateful_step_count=25, derandomize=True, deadline=None, database=None
)
