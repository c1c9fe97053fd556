"""Plain functions, and the options on precision."""

import functools

import pytest
import torch
from torch.testing import assert_close

from tensoryard import errors


def test_a_function_is_watched_with_what_it_closes_over(tpu):
    linear, offset = torch.nn.Linear(2, 2), torch.ones(2)

    def function(x, *, scale=2):
        return linear(x) * scale + offset

    remote, x = tpu.load(function), torch.randn(2)
    assert_close(remote(x), function(x))
    for tensor in (offset, linear.bias.data):
        tensor.add_(1)
        with pytest.raises(errors.FailedPrecondition, match="sync"):
            remote(x)
        remote.sync()
        assert_close(remote(x, scale=3), function(x, scale=3))


def test_a_function_may_update_a_modules_buffers_but_no_loose_tensor(tpu):
    norm, total = torch.nn.BatchNorm1d(2), torch.zeros(())
    remote = tpu.load(lambda x: norm(x))
    for _ in range(2):
        remote(torch.ones(3, 2))
    assert norm.num_batches_tracked == 2
    with pytest.raises(errors.InvalidArgument, match="register it as buffer"):
        tpu.load(lambda x: total.add_(x.sum()))(torch.ones(2))
    assert total == 0


def test_builtins_methods_and_partials_load(tpu):
    linear, x = torch.nn.Linear(2, 2), torch.randn(2)
    for function in (torch.sin, linear.forward, functools.partial(torch.add, torch.ones(2))):
        assert_close(tpu.load(function)(x), function(x))
    with pytest.raises(errors.InvalidArgument, match="not a int"):
        tpu.load(3)


def test_a_refusal_names_the_functions_line(tpu):
    def function(x):
        return x.nonzero()

    with pytest.raises(errors.InvalidArgument) as caught:
        tpu.load(function)(torch.ones(2))
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}\n" in str(caught.value)


def test_autocast_casts_what_eager_casts(tpu):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = torch.nn.Sequential(model, torch.nn.Linear(8, 8))
    x = torch.randn(2, 3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    assert expected.dtype == torch.bfloat16
    assert_close(tpu.load(model, autocast=torch.bfloat16)(x), expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({}, "HIGHEST"),
        ({"matmul_precision": "high"}, "HIGH"),
        ({"matmul_precision": "medium"}, "DEFAULT"),
    ],
)
def test_matmul_precision_reaches_xla(tpu, options, word):
    remote, x = tpu.load(lambda x: x @ x, **options), torch.ones(2, 2)
    assert_close(remote(x), x @ x)
    assert f"precision = [{word}, {word}]" in remote.stablehlo()


@pytest.mark.parametrize("options", [{"autocast": torch.int8}, {"matmul_precision": "best"}])
def test_an_unknown_option_is_refused(tpu, options):
    with pytest.raises(errors.InvalidArgument, match=next(iter(options))):
        tpu.load(torch.sin, **options)(torch.ones(1))
