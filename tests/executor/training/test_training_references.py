"""A trainer's weights live on the executor, and Python can reach the local ones in many ways."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tensoryard import errors
from tests.executor.learners import adam, assert_near, batches, eager_step, mlp, twins


def penalized(model):
    weights = list(model.parameters())
    return lambda y, target: cross_entropy(y, target) + sum(x.square().sum() for x in weights)


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.last = [self.layers[-1].weight]

    def forward(self, x):
        return self.layers(x) * self.last[0].sum(1)


def test_a_parameter_is_trained_through_any_list_that_holds_it(tpu):
    model, optimizer, other, other_optimizer = twins(Listing(), adam)
    trainer = tpu.trainer(model, penalized(model), optimizer)
    for x, target in batches(3):
        expected = eager_step(other, other_optimizer, x, target, penalized(other))
        assert_near(trainer.step(x, target), expected)
    assert_near(trainer.forward(x), other(x))


@pytest.mark.filterwarnings("ignore:A model attribute")
@pytest.mark.parametrize("derive", [torch.t, torch.detach, torch.sin])
@pytest.mark.parametrize("role", ["constant", "argument"])
def test_a_tensor_made_from_a_parameter_beforehand_is_refused(tpu, derive, role):
    model, (x, _) = mlp(), batches(1)[0]
    derived = derive(model[0].weight)
    constant, argument = (derived, None) if role == "constant" else (x, derived)

    def loss(y, target):
        return y.sum() * constant.sum() * (1 if target is None else target.sum())

    with pytest.raises(errors.InvalidArgument, match=r"made from model\.0\.weight before"):
        tpu.trainer(model, loss, adam(model)).step(x, argument)


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, y, target):
        self.calls = self.calls + 1
        return self.calls * cross_entropy(y, target)


def test_a_loss_that_keeps_state_is_refused_and_left_as_it_was(tpu):
    model, warming, history = mlp(), Warming(), []

    def logged(y, target):
        history.append(cross_entropy(y, target))
        return history[-1]

    for loss, culprit in ((warming, "loss_fn.calls"), (logged, "history")):
        with pytest.raises(errors.InvalidArgument, match=f"changes {culprit},"):
            tpu.trainer(model, loss, adam(model)).step(*batches(1)[0])
    assert (warming.calls.item(), history) == (0, [])
