"""Every allowed op against eager PyTorch, on edge values that OpInfo's samples lack."""

import pytest
import torch

from tensoryard.api.executor.v1 import executor_pb2 as pb
from tensoryard.api.executor.v1.program_pb2 import Program
from tests.executor.compiler import op_cases, op_cases_rare
from tests.executor.compiler.op_comparison import differences, drawn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of ops in beta, or deprecated

QUICK = [(op_cases, torch.float32)]
SLOW = [(op_cases_rare, dtype) for dtype in (torch.float32, torch.float64, torch.int64)] + [
    (op_cases, getattr(torch, name))
    for name in ("bool", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8")
]


@pytest.mark.parametrize(
    ("cases", "dtype"),
    QUICK + [pytest.param(*pair, marks=pytest.mark.slow) for pair in SLOW],
    ids=lambda value: getattr(value, "__name__", str(value)).rpartition(".")[2],
)
def test_ops_match_eager(server, cases, dtype):
    found = differences(server, cases, dtype)
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_every_allowed_op_has_a_case(server, channel):
    for cases, dtype in [*QUICK, (op_cases, torch.int64), (op_cases_rare, torch.float32)]:
        differences(server, cases, dtype)
    drawn(server)
    used = set()
    for path in server.data_dir.glob("principals/*/programs/*"):
        program = Program.FromString(path.read_bytes())
        if any("op_comparison.py" in node.source for node in program.nodes):
            used |= {node.op for node in program.nodes}
    allowed = channel.call(pb.GetCapabilitiesRequest(), pb.GetCapabilitiesResponse).ops
    assert sorted(op for op in set(allowed) - used if op.startswith("aten.")) == []
