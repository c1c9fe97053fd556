"""The ops that training uses differentiate as autograd does, at ties, zeros and extremes too."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tensoryard import errors
from tests.executor.compiler import op_cases

CASES = op_cases.by_line(
    [
        # Corners. `t` and `u` are small integers, so they hold zeros and ties.
        lambda t: (t.relu(), t.abs(), F.leaky_relu(t), F.relu6(3 * t), F.hardtanh(t)),
        lambda t, u: (t.clamp(-1, 1), t.clamp(min=0), t.clamp(u, u + 1), t.clamp(max=u)),
        lambda t, u: (t.maximum(u), t.minimum(u), t.fmax(u), t.atan2(u)),
        lambda t: (t.max(), t.amax(1), t.max(1).values, t.min(0).values),
        lambda t, u: (F.hardswish(3 * t), F.hardsigmoid(3 * t), F.prelu(t, u[0]), F.elu(t)),
        # Branches that overflow, or that are not taken.
        lambda far: (F.elu(far), F.softplus(far), F.mish(far), F.logsigmoid(far), F.silu(far)),
        lambda far: (F.gelu(far), F.gelu(far, approximate="tanh"), far.sigmoid(), far.tanh()),
        lambda t: ((t - 0.5).clamp(min=0).sqrt(), t.relu().sqrt(), t * 1e-25 / (t * 0 + 1e-25)),
        lambda t, u: (t**2, t**0, t.abs() ** u.abs(), 2**t),
        lambda t: [(t * (torch.arange(4) > 0)[:, None]).norm(p, 1) for p in (1, 2, 3, math.inf)],
        lambda t, x: (
            t[:, :1].expand(4, 3).std(1),
            x.var(0),
            F.normalize(t * (torch.arange(4) > 0)[:, None]),
        ),
        lambda t, u: (torch.cdist(t, t), F.cosine_similarity(t, u)),
        lambda x, y, mask: (x.where(mask, y), x.masked_fill(mask, 1), x * x.detach()),
        lambda x, mask: (x.log_softmax(0), x.masked_fill(mask.triu(1), -math.inf).softmax(1)),
        # Indices.
        lambda x, i, places: (x[i // 2], x.gather(1, places), x.index_select(1, i), x.sort(0)[0]),
        lambda x, y, places: (
            x.scatter_add(1, places, y[:2, :3]),
            x.scatter(1, places, y[:2, :3]),
        ),
        lambda t, u, places: t.scatter_reduce(1, places, u[:2, :3], "amax", include_self=False),
        lambda x, places: F.embedding(places % 4, x, padding_idx=-2),
        lambda x, places: F.embedding(places % 4, x, scale_grad_by_freq=True),
        # Losses.
        lambda x, i: F.cross_entropy(x[:3], i, ignore_index=2, label_smoothing=0.1),
        lambda x, y, i: (F.nll_loss(x[:3], i), F.mse_loss(x, y), F.cross_entropy(x, y.softmax(1))),
        lambda t, u: (F.l1_loss(t, u), F.smooth_l1_loss(t, u), F.huber_loss(t, u)),
        lambda t, mask: F.binary_cross_entropy((t / 2).clamp(0, 1), mask.to(t.dtype)),
        lambda t, far, y: [F.binary_cross_entropy_with_logits(z, y.sigmoid()) for z in (t, far)],
        # Layers.
        lambda x, y: (
            F.linear(x, y, y[:, 0]),
            F.layer_norm(x, [6], *y[:2]),
            F.rms_norm(x, [6], y[2]),
        ),
        lambda image, kernel, v: F.conv2d(image, kernel, v, 2, 1, groups=2),
        lambda image, kernel, v: F.conv_transpose2d(image, kernel, v, 2, 1, 1, groups=2),
        lambda image, v: (
            F.group_norm(image, 2, v, v),
            F.batch_norm(image, None, None, v, v, True),
        ),
        lambda t: (F.max_pool2d(t[None], 3, 2, 1), F.max_pool2d(t[None], 2, 1, dilation=2)),
        lambda t: (F.avg_pool2d(t[None], 3, 2, 1), F.adaptive_avg_pool2d(t[None], 3)),
        lambda image: F.scaled_dot_product_attention(image, image, image, is_causal=True),
        # The mask hides every key from some queries.
        lambda x, y, mask: F.scaled_dot_product_attention(x, y, y, mask[:, :4] & mask[:, :1]),
        lambda x, y, mask: F.scaled_dot_product_attention(
            x, y, y, x[:, :4].masked_fill(~mask[:, :1], -math.inf)
        ),
    ]
)


class Losses(torch.nn.Module):
    """Each case has parameters of its own, and each element of its results another weight."""

    def __init__(self, cases):
        super().__init__()
        inputs = op_cases.inputs(torch.float32)
        inputs |= {"t": inputs["x"].round(), "u": inputs["y"].round(), "far": inputs["x"] * 200}
        self.cases, self.fixed, self.own = list(cases.values()), inputs, torch.nn.ModuleDict()
        for name, case in cases.items():
            wanted = {key: inputs[key].clone() for key in inspect.signature(case).parameters}
            floats = {key: x for key, x in wanted.items() if x.is_floating_point()}
            self.own[name.replace(".", "_")] = torch.nn.ParameterDict(floats)

    def forward(self, weights):
        results = []
        for case, own in zip(self.cases, self.own.values(), strict=True):
            names = inspect.signature(case).parameters
            found = case(*(own[key] if key in own else self.fixed[key] for key in names))
            results += [found] if torch.is_tensor(found) else found
        flat = torch.cat([x.flatten() for x in results])
        return flat @ weights[: len(flat)]


WEIGHTS = torch.randn(20_000, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_gradients_match_autograd(tpu, part):
    model = Losses(dict(list(CASES.items())[part::3]))
    actual = tpu.load(model).grad(None, WEIGHTS)
    model(WEIGHTS).backward()
    faults = []
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        if not torch.allclose(actual[name], parameter.grad, rtol=1e-4, atol=1e-5):
            faults.append(f"{name}:\n{actual[name]}, not\n{parameter.grad}")
    assert not faults, "\n".join(faults)


def test_dropout_passes_gradients_to_what_it_kept(tpu):
    model = torch.nn.Sequential(torch.nn.Embedding(1, 400), torch.nn.Dropout(0.5))
    torch.nn.init.ones_(model[0].weight)
    found = tpu.load(model).options(seed=0).grad(lambda y, _: y.sum(), torch.tensor(0), None)
    assert found["0.weight"].unique().tolist() == [0, 2]
    assert_close(found["0.weight"].sum(), found.loss)


def test_an_op_with_no_gradient_here_is_refused_only_if_differentiated(tpu):
    def refused(x):
        return x[:, :4].matrix_exp()

    with pytest.raises(errors.InvalidArgument, match=r"matrix_exp.*its gradient") as caught:
        tpu.load(Losses({"case": refused})).grad(None, WEIGHTS)
    assert f"{__file__}:" in str(caught.value)

    model = Losses({"case": lambda x: refused(x.detach()) @ x})
    model(WEIGHTS).backward()
    assert_close(tpu.load(model).grad(None, WEIGHTS)["own.case.x"], model.own["case"]["x"].grad)
