"""Whose fault it is when a lowering fails."""

from dataclasses import replace

import jax
import pytest

from tensoryard import errors
from tensoryard.errors import Reason
from tensoryard.executor.compiler import referee
from tensoryard.executor.compiler.executable import compile_program
from tensoryard.executor.compiler.lowerings import LOWERINGS
from tensoryard.executor.devices.layout import Layout
from tests.executor.programs import floats, scaling

MUL = "aten.mul.Tensor"


def failure(op=MUL, size=2):
    program = scaling(floats(1, 2))
    program.nodes[0].op, program.nodes[0].results[0].shape[0] = op, size
    with pytest.raises(errors.Error) as caught:
        compile_program(program, Layout(jax.devices("cpu")[:1]))
    return caught.value


def plant(monkeypatch, bug):
    monkeypatch.setitem(LOWERINGS, MUL, replace(LOWERINGS[MUL], function=bug))


@pytest.mark.parametrize("bug", [lambda ctx, x, y: x.oops, lambda ctx, x, y: x[:1]])
def test_a_crash_or_a_wrong_shape_for_a_valid_node_is_our_bug(monkeypatch, bug):
    plant(monkeypatch, bug)
    error = failure()
    assert (error.code, error.reason) == ("INTERNAL", Reason.BUG)
    assert MUL in str(error)
    assert error.__cause__ is not None


def test_what_torch_refuses_is_the_callers_fault():
    assert failure(size=3).reason == Reason.BAD_PROGRAM
    assert failure("aten.bitwise_and.Tensor").reason == Reason.BAD_PROGRAM  # only eager refuses


def test_a_child_that_died_is_replaced(monkeypatch):
    plant(monkeypatch, lambda ctx, x, y: x.oops)
    referee._child().kill()
    assert [failure().reason for _ in range(2)] == [Reason.BAD_PROGRAM, Reason.BUG]
