"""Random programs of views, writes in place and stops: eager's results, or a refusal."""

import random

import pytest
import torch
from torch.testing import assert_close

from tensoryard import errors

# Each statement leaves every variable a 2 x 2 tensor. `w` and `v` are trained, `x` is the input,
# and `m` a buffer.
MAKING = [
    "{a} = torch.zeros_like({b})",
    "{a} = {b}.new_ones(2, 2)",
    "{a} = torch.ones(2, 2).to({b}).expand_as({b})",
    "{a} = {b}.view_as({c})",
    "{a} = {b}.type_as({c})",
    "{a} = {b}.t()",
    "{a} = {b}.clone()",
    "{a} = {b} + 2 * {c}",
    "{a} = ({b} > 0).to({c})",
    "{a} = {b}.detach()",
    "{a} = {b}.data",
    "with torch.no_grad(): {a} = {b} + {c}",
    "with torch.no_grad(): {a} = {b}.contiguous()",
    "with torch.no_grad(): {a} = {b}[:]",
    "{a} = torch.broadcast_tensors({b}, {c})[0]",
    "{a} = {b} * {c}.sum().item()",
]
WRITING = [
    "{a} += 3 * {b}",
    "{a}[0] = 2 * {b}[1]",
    "{a}[:, 1].add_(2 * {b}[0])",
    "{a}.copy_(2 * {b})",
    "{a}.index_copy_(0, torch.tensor([1, 0]), 2 * {b})",
    "{a}.masked_fill_(x > 0, 1)",
    "{a}.data.add_(2 * {b})",
    "{a}.data = 2 * {b}.data",
    "{a}.zero_()",
    "torch.add(2 * {b}, 1, out={a})",
    "with torch.no_grad(): {a} += 2 * {b}",
]


def source(seed):
    draw, lines = random.Random(seed), []
    for statements in (MAKING, WRITING, MAKING, WRITING):
        a = draw.choice("pqr" if statements is MAKING else "pqrpqrxm")
        b, c = draw.choices("pqrwvxm", k=2)
        lines.append(draw.choice(statements).format(a=a, b=b, c=c))
    return "\n".join(lines)


class Program(torch.nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text = text
        self.w = torch.nn.Parameter(torch.tensor([[0.3, -1.1], [0.7, 0.2]]))
        self.v = torch.nn.Parameter(torch.tensor([[-0.4, 0.9], [1.3, -0.6]]))
        self.register_buffer("m", torch.tensor([[1.2, -0.2], [0.1, -0.9]]))
        self.double()

    def forward(self, x):
        names = {"torch": torch, "x": x, "w": self.w, "v": self.v, "m": self.m}
        exec(f"p, q, r = 2 * w, 2 * x, torch.zeros_like(v)\n{self.text}", names)
        return eval("(p + 3 * q + 7 * r + 5 * x - m + w * v).sin().sum()", names)


def outcome(text, run):
    model, x = Program(text), torch.tensor([[0.5, -0.8], [-0.1, 0.6]]).double()
    return run(model, x) | {"x": x, "state": model.state_dict()}


def eager(model, x, differentiate):
    with torch.set_grad_enabled(differentiate):
        loss = model(x)
    if not differentiate:
        return {"loss": loss}
    loss.backward()
    return {"loss": loss, "w": model.w.grad, "v": model.v.grad}


def agrees(tpu, text, differentiate=True):
    """False if eager PyTorch or the executor refuses the program."""

    def remote(model, x):
        if not differentiate:
            return {"loss": tpu.load(model)(x)}
        found = tpu.load(model).grad(None, x)
        return {"loss": found.loss, **found}

    try:
        expected = outcome(text, lambda model, x: eager(model, x, differentiate))
    except RuntimeError:
        return False
    try:
        actual = outcome(text, remote)
    except errors.InvalidArgument as error:
        if error.reason in ("UNSUPPORTED_MODEL", "EXPORT_FAILED"):
            return False
        raise
    assert_close(actual, expected, msg=lambda why: f"{text}\n{why}")
    return True


@pytest.mark.parametrize(
    "text",
    [
        "r += w; p = v.new_ones(2, 2); p[0] = w[1]; q = (w > 0).to(w); q.mul_(v)",
        "r = torch.empty_like(w).index_copy_(0, torch.tensor([1, 0]), w)",
        "q = m.view_as(w); q += 1; r = x.data * w.data; m.data.add_(v.detach())",
    ],
)
def test_a_write_keeps_its_gradient(tpu, text):
    assert agrees(tpu, text)


def test_data_is_read_and_written_in_a_plain_call(tpu):
    assert agrees(tpu, "r = x.data * w.data; m.data.add_(v); p.data[0] = 1", differentiate=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("q.data = 2 * x", r"assigns to a tensor's \.data"),
        ("q = x.detach(); q += w", r"from \.data or detach\(\), with add_"),
        ("m.data.copy_(w)", r"from \.data or detach\(\), with copy_"),
    ],
)
def test_a_write_that_tracing_would_get_wrong_is_refused(tpu, text, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        tpu.load(Program(text)).grad(None, torch.ones(2, 2).double())


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [False, True])
def test_a_random_program_is_right_or_refused(tpu, differentiate):
    assert sum(agrees(tpu, source(seed), differentiate) for seed in range(40)) >= 15
