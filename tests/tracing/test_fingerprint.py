from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tensoryard import errors
from tensoryard.tracing.functions import Function
from tensoryard.tracing.guards import fingerprint


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(64)).sum().backward()
    optimizer.step()


CHANGES = {
    "optimizer step": (step, "model.0.weight"),
    "one element": (lambda m: m[0].weight.detach()[3, 5].add_(1), "model.0.weight"),
    "through .data": (lambda m: m[0].weight.data.mul_(2), "model.0.weight"),
    "new parameter": (
        lambda m: setattr(m[0], "bias", nn.Parameter(torch.ones(64))),
        "model.0.bias",
    ),
    "dtype": (lambda m: m.double(), "model.0.weight"),
    "mode of a part": (lambda m: m[1].eval(), "model.1.training"),
    "setting": (lambda m: setattr(m[1], "negative_slope", 0.5), "model.1.negative_slope"),
    "numpy array": (lambda m: m.scales.put(1, 2), "model.scales"),
    "function": (lambda m: setattr(m, "activation", torch.tanh), "model.activation"),
    "new layer": (lambda m: m.append(nn.ReLU()), "model.2"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named(name):
    model, (change, culprit) = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU()), CHANGES[name]
    model.scales, model.activation = np.ones(3), torch.relu
    before = fingerprint.take(model)
    model(torch.ones(64)).sum().backward()
    assert fingerprint.changes(before, fingerprint.take(model)) == []
    change(model)
    assert fingerprint.changes(before, fingerprint.take(model))[0] == culprit


def test_the_values_that_a_function_names_are_watched_and_no_others():
    scope = {"scale": 1, "loss": 0, "args": SimpleNamespace(beta=1, epoch=0), "weights": [1, 2]}
    scope["config"] = {"alpha": 1, "step": 0}
    source = "lambda y: sum(scale * w for w in weights) * args.beta * config['alpha'] * y.loss"
    model = Function(eval(source, scope))
    before = fingerprint.take(model)
    scope["loss"] = scope["args"].epoch = scope["config"]["step"] = 5
    assert fingerprint.changes(before, fingerprint.take(model)) == []
    scope["scale"] = scope["args"].beta = scope["config"]["alpha"] = scope["weights"][0] = 5
    changed = set(fingerprint.changes(before, fingerprint.take(model)))
    assert changed == {"scale", "args.beta", "config['alpha']", "weights"}


def test_hooks_are_refused_by_name():
    def spy(module, args, output):
        pass

    model = nn.Sequential(nn.ReLU())
    with model[0].register_forward_hook(spy), pytest.raises(errors.Error, match=r"model\.0 .* spy"):
        fingerprint.take(model)


def test_lazy_parameters_are_refused():
    with pytest.raises(errors.InvalidArgument, match="Call it once locally"):
        fingerprint.take(nn.LazyLinear(2))
