"""Calls of `scaled_dot_product_attention`, as one model that has their operands for parameters."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close


class Case(torch.nn.Module):
    """`mask` makes one from the numbers of queries and keys. A `Parameter` gets a gradient too."""

    def __init__(self, query, key=None, value=None, mask=None, **options):
        super().__init__()
        shapes = query, key or query, value or key or query
        self.operands = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
        made = mask and mask(shapes[0][-2], shapes[1][-2])
        if isinstance(made, torch.nn.Parameter):
            self.mask = made
        else:
            self.register_buffer("mask", made)
        self.options = options

    def forward(self):
        return F.scaled_dot_product_attention(*self.operands, self.mask, **self.options)


class Together(torch.nn.Module):
    def __init__(self, makers):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.cases = torch.nn.ModuleDict({name: make() for name, make in makers.items()})

    def forward(self, scale):
        """A loss in which each element has another weight, and the results."""
        results = {name: case() for name, case in self.cases.items()}
        flat = torch.cat([x.float().flatten() for x in results.values()])
        return (flat * torch.arange(len(flat)).remainder(17).sub(8)).sum() * scale, results


def assert_as_eager(model, results, gradients, **tolerances):
    """Eager's plain formula is the reference, in float32. Its fused kernels have quirks."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss, expected = model.float()(SCALE)
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    expected |= dict(zip(dict(model.named_parameters()), wanted, strict=True))
    actual = {name: x.float() for name, x in {**results, **gradients}.items()}
    assert_close(actual, expected, **tolerances)


SCALE = torch.tensor(1 / 8)


def padded(queries, keys):
    """Causal, and the first row of two is padded on the left, so its first queries see nothing."""
    real = torch.arange(keys) >= torch.tensor([keys // 2 + 3, 0])[:, None]
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) & real[:, None, None]


def window(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril().triu(-70)


def additive(mask, hidden=-torch.inf):
    return lambda *sizes: torch.randn(sizes).where(mask(*sizes), hidden)


def learned(*shape):
    return lambda *_: torch.nn.Parameter(torch.randn(shape))
