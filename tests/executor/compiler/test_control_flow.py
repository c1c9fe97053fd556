import pytest
import torch
from torch.testing import assert_close

from tensoryard import errors


def test_cond_runs_and_checks_only_the_branch_taken(tpu):
    linear = torch.nn.Linear(3, 3).requires_grad_(False)

    def function(x, i):
        return torch.cond(x.sum() > 0, lambda: linear(x)[:1] * 2, lambda: x[i], ())

    remote, x, inside, outside = tpu.load(function), torch.ones(3), *torch.tensor([[1], [7]])
    assert_close(remote(x, outside), linear(x)[:1] * 2)
    assert_close(remote(-x, inside), -x[:1])
    with pytest.raises(errors.OutOfRange, match="index 7"):
        remote(-x, outside)


def test_a_loop_with_a_branch_inside_counts_the_steps_of_collatz(tpu):
    def body(n, steps):
        return torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    def function(n):
        return torch.while_loop(lambda n, steps: n != 1, body, (n, torch.zeros_like(n)))[1]

    remote = tpu.load(function)
    assert [remote(torch.tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]
    with pytest.raises(errors.InvalidArgument, match="did not end within the limit"):
        remote(torch.tensor(0))


def test_a_failed_check_ends_a_loop(tpu):
    def function(links, at):
        return torch.while_loop(lambda at: (at != 0).all(), lambda at: (links[at],), (at,))[0]

    remote = tpu.load(function)
    assert remote(torch.tensor([0, 2, 0]), torch.tensor([1])).tolist() == [0]
    with pytest.raises(errors.OutOfRange, match="index 9"):
        remote(torch.tensor([0, 2, 9]), torch.tensor([1]))


def test_item_can_stand_for_a_number(tpu):
    remote = tpu.load(lambda x: x * x.sum().item())
    for x in torch.tensor([[1.0, 2], [3, 4]]):
        assert_close(remote(x), x * x.sum())


def test_an_item_that_tracing_pins_is_not_taken_for_a_constant(tpu):
    remote = tpu.load(lambda x, n: x + torch.arange(n.item()))
    with pytest.raises(errors.InvalidArgument, match=r"computed from \.item"):
        remote(torch.ones(3), torch.tensor(1))
