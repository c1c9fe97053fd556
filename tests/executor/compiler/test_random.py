"""Random ops follow the call's seed, and have the distributions of eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tensoryard import errors
from tests.executor.compiler.op_cases import RANDOM
from tests.executor.compiler.op_comparison import PROBABILITIES, draw, drawn


@pytest.mark.slow
def test_each_op_has_eagers_distribution(server):
    torch.manual_seed(0)
    actual, expected = drawn(server), draw(PROBABILITIES)
    assert len(actual) == len(RANDOM)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = (values.flatten().double().sort().values for values in (got, wanted))
        points = torch.cat([got, wanted]) + 1e-5
        # Kolmogorov and Smirnov's distance. Equal distributions exceed this once in 10**7 tries.
        gap = torch.searchsorted(got, points) - torch.searchsorted(wanted, points)
        assert gap.abs().max() < 0.03 * len(PROBABILITIES), position


def test_the_seed_decides_and_no_two_draws_share_numbers(tpu):
    def function(x):
        def body(i, rows):
            return i + 1, torch.cat([rows[1:], torch.rand_like(rows[:1])])

        _, rows = torch.while_loop(lambda i, rows: i < 2, body, (torch.tensor(0), x))
        return torch.cat([rows, torch.rand_like(x), torch.rand_like(x)])

    remote, x = tpu.load(function), torch.zeros(2, 4)
    first, again, other, high = (remote.options(seed=s)(x) for s in (5, 5, 6, 5 + 2**32))
    assert torch.equal(first, again)
    assert len(torch.cat([first, other, high]).unique()) == 3 * first.numel()


def test_without_a_seed_it_follows_torchs(tpu):
    remote, x = tpu.load(torch.nn.Dropout()), torch.ones(100)
    torch.manual_seed(0)
    first, second = remote(x), remote(x)
    torch.manual_seed(0)
    assert torch.equal(remote(x), first)
    assert not torch.equal(first, second)


def test_attention_drops_weights(tpu):
    def function(x):
        return F.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.25)

    weights = tpu.load(function).options(seed=0)(torch.eye(64)[None])
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 64 / 0.75]))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_a_bad_probability_raises(tpu):
    with pytest.raises(errors.InvalidArgument, match="outside 0 to 1"):
        tpu.load(torch.bernoulli)(torch.tensor([1.5]))
