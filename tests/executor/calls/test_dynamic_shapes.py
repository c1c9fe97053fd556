"""A declared dynamic dimension needs no new export, and export's guards are never ignored."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

from tensoryard import errors


def traced(tpu, function, **options):
    """The loaded function, and a count of its exports. Its Python runs once for each."""
    traces = []
    note = traces.append  # A function that names the list would be refused for changing it.

    def counted(x, *rest):
        note(None)
        return function(x, *rest)

    return tpu.load(counted, **options), traces


def test_one_export_serves_every_declared_size(tpu):
    def function(x):
        batch, length = x.shape
        ramp = torch.arange(length) / length**0.5
        doubled = F.interpolate(x[None], scale_factor=2.0)
        return (x + ramp).reshape(batch * length)[1:], torch.cat([x, x], 1).sum(0), doubled

    remote, traces = traced(tpu, function, dynamic_shapes={"x": {0: Dim("b"), 1: Dim.AUTO}})
    for x in (torch.randn(3, 5), torch.randn(4, 4), torch.randn(9, 2).t(), torch.randn(3, 5)):
        assert_close(remote(x), function(x))
    assert len(traces) == 1


def test_a_call_that_breaks_a_guard_is_exported_again(tpu):
    def function(x):
        return x * 2 if x.shape[0] % 2 == 0 and x.shape[0] > 3 else x - 1

    remote, traces = traced(tpu, function, dynamic_shapes=[[Dim.DYNAMIC]])
    for size, exports in [(4, 1), (8, 1), (5, 2), (7, 2), (2, 3), (1, 4), (0, 5), (6, 5)]:
        x = torch.randn(size)
        assert_close(remote(x), function(x))
        assert len(traces) == exports, size


def test_sizes_that_tracing_took_for_equal_are_held_to_it(tpu):
    remote = tpu.load(lambda x, y: (x + y, x.shape), dynamic_shapes=[{0: Dim.AUTO}] * 2)
    for sizes in [(3, 3), (4, 4), (4, 1)]:
        x, y = (torch.randn(size) for size in sizes)
        total, shape = remote(x, y)
        assert_close(total, x + y)
        assert shape == x.shape
    with pytest.raises(errors.InvalidArgument, match="could not trace"):
        remote(torch.ones(4), torch.ones(5))


def test_a_branch_can_depend_on_a_size(tpu):
    def function(x):
        return torch.cond(x.shape[0] > 3, lambda x: x * x.shape[0], torch.sin, (x,))

    remote, traces = traced(tpu, function, dynamic_shapes={"x": {0: Dim.AUTO}})
    for x in (torch.randn(5), torch.randn(2), torch.randn(7)):
        assert_close(remote(x), x * len(x) if len(x) > 3 else x.sin())
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ({"x": {0: Dim("batch", max=4)}}, "outside its declared range, 0 to 4"),
        ({"y": {0: Dim.AUTO}}, "does not take"),
        ({"x": {3: Dim.AUTO}}, "names dimension 3"),
        ({"x": {0: "batch"}}, "where a torch.export.Dim belongs"),
    ],
)
def test_a_wrong_declaration_is_refused(tpu, shapes, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        tpu.load(lambda x: -x, dynamic_shapes=shapes)(torch.ones(5))
