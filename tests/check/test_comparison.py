import math

import pytest
import torch

from tensoryard.check.comparison import compare
from tensoryard.check.results import Fault

EXPECTED = torch.full((1000, 1000), 0.01).index_fill(0, torch.tensor(0), 1.0)


def with_one(value):
    return EXPECTED.index_put((torch.tensor(500), torch.tensor(500)), torch.tensor(value))


@pytest.mark.parametrize(
    "actual",
    [with_one(0.1), with_one(math.nan), with_one(math.inf), EXPECTED.round(), EXPECTED[:1]],
    ids=["one element", "nan", "infinity", "all the small elements", "a shape that broadcasts"],
)
def test_it_finds(actual):
    with pytest.raises(Fault, match="Wrong second"):
        compare(
            {"first": EXPECTED, "second": actual},
            {"first": EXPECTED, "second": EXPECTED},
            torch.bfloat16,
        )


def test_rounding_is_allowed_only_in_the_type_that_was_asked_for():
    exact = {"x": torch.linspace(0, 1, 1000)}
    rounded = {"x": exact["x"].bfloat16()}
    assert compare(rounded, exact, torch.bfloat16) == "within 2e-03 of eager"
    with pytest.raises(Fault):
        compare(rounded, exact, torch.float32)
