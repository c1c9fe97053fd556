"""Every op, forward and backward, as JAX lowers it for a TPU. No TPU compiler sees the result."""

import re

import pytest
import torch

from tensoryard import errors
from tensoryard.executor.compiler import interpreter
from tests.compile import single_ops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of ops in beta, or deprecated

# What a TPU's compiler is reported to refuse.
REFUSED_LATER = {
    "a product of int64": r"(dot_general|convolution|ragged_dot).*i64>, tensor<[\dx]*u?i64>\) ->",
    "a float64's bits": r"(bitcast_convert|next_after).*f64>",
    "complex128": r"complex<f64>",
    "an LU decomposition in float64": r"LuDecomposition.*f64>",
}
WIDE_PRODUCT = r"(dot_general|convolution|ragged_dot).*: \(.*f32>.*\) ->"


def faults(program):
    """Raises if the op is refused."""
    text, types = single_ops.lowered(program), single_ops.types(program)
    patterns = dict(REFUSED_LATER)
    if "float64" not in types:
        patterns["float64"] = r"f64>"
    if "bfloat16" in types and "float32" not in types:
        patterns["a product in float32"] = WIDE_PRODUCT
    return [name for name, pattern in patterns.items() if re.search(pattern, text)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.float64], ids=str
)
def test_an_op_lowers_to_what_a_tpu_has_or_is_refused_by_name(dtype):
    found, refused = {}, set()
    for program in single_ops.programs(dtype):
        op = program.nodes[0].op
        try:
            found |= {op: names} if (names := faults(program)) else {}
        except errors.InvalidArgument as error:
            if error.reason != errors.Reason.UNSUPPORTED_OP or op not in str(error):
                raise
            wide = {"float64", "complex128"} & single_ops.types(program)
            if not any(f"on {name}, on a TPU" in str(error) for name in wide):
                refused.add(op.split(".")[1])
    assert found == {}
    others = {torch.bfloat16: {"histc"}, torch.int64: {"convolution", "_trilinear"}}
    assert refused == {"linalg_eig", "_linalg_eigvals"} | others.get(dtype, set())


def test_the_cases_hold_every_op():
    types = torch.float32, torch.int64
    lowered = {program.nodes[0].op for dtype in types for program in single_ops.programs(dtype)}
    assert {op for op in interpreter.OPS if op.startswith("aten.")} == lowered


@pytest.mark.parametrize("function", [torch.linalg.eigh, torch.linalg.svd, torch.linalg.qr])
def test_the_algorithms_for_large_matrices_lower_too(function):
    whole = single_ops.exported(lambda x: tuple(function(x)), torch.empty(300, 300))
    assert [name for program in single_ops.apart(whole) for name in faults(program)] == []


def test_a_number_from_a_tensor_is_no_float64():
    whole = single_ops.exported(lambda x: x * x.sum().item(), torch.empty(3))
    assert set().union(*map(single_ops.types, single_ops.apart(whole))) == {"float32"}


@pytest.mark.parametrize(
    "function",
    [torch.matmul, lambda x, y: torch.addmm(x[0, :, :1], x[0], y[0]), lambda x, y: x[0] @ y],
)
def test_products_of_int64_are_exact_as_they_are_lowered_for_a_tpu(function):
    x, y = (torch.randint(-(2**30), 2**30, shape) for shape in ((2, 3, 4), (2, 4, 5)))
    assert single_ops.run_as_for_a_tpu(function, x, y).tolist() == function(x, y).tolist()
