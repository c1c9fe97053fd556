"""Damaged programs, on the wire: each runs or is refused, and the executor carries on."""

import grpc
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensoryard import errors
from tensoryard.api.executor.v1 import executor_pb2 as rpc
from tensoryard.api.executor.v1 import program_pb2 as pb
from tensoryard.rpc import chunks
from tests.executor.programs import execute, floats, load, pair, scaling, spec, tensor, upload

WEIGHT = floats(6, 7)
SEEDED = settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
REFUSED = {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}


@pytest.fixture
def send(server, channel):
    """Sends bytes as a LoadProgramRequest, and gives the status."""

    def status(data):
        try:
            method(data)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    upload(channel, WEIGHT)
    with grpc.insecure_channel(server.address) as plain:
        method = plain.unary_unary("/tensoryard.executor.v1.Executor/LoadProgram")
        yield status
    assert execute(channel, load(channel, scaling(WEIGHT)), pair(1, 2)).outputs[0] == pair(6, 14)


def sound():
    program = scaling(WEIGHT)
    program.nodes.add(name="z", op="aten.neg.default", args=[tensor("y")], results=[spec(2)])
    program.outputs[0].name = "z"
    return program


def wire(program):
    """Framed here, because protobuf refuses to copy a deep program into a request."""
    field = rpc.LoadProgramRequest.PROGRAM_FIELD_NUMBER
    return next(chunks.encode(memoryview(program.SerializeToString()), field))


def a_spec(program, draw):
    specs = [program.inputs[0].spec, program.weights[0].spec, program.nodes[1].results[0]]
    return specs[draw(st.integers(0, 2))]


def unknown_op(program, draw):
    program.nodes[1].op = draw(st.sampled_from(["", "os.", "aten."])) + draw(st.text(max_size=9))


def cycle(program, draw):
    program.nodes[0].args[0].tensor.name = draw(st.sampled_from(["y", "z"]))


def dangling_name(program, draw):
    program.outputs[0].name = draw(st.text().filter(lambda name: name not in list("xwyz")))


def dangling_index(program, draw):
    program.nodes[1].args[0].tensor.index = draw(st.integers(1, 2**32 - 1))


def repeated_name(program, draw):
    program.nodes[0].name = draw(st.sampled_from(["x", "w", "z"]))


def absurd_shape(program, draw):
    sizes = st.integers(-(2**63), -1) | st.integers(2**40, 2**63 - 1)
    a_spec(program, draw).shape.extend(draw(st.lists(sizes, min_size=1, max_size=20)))


def short_tensor(program, draw):
    a_spec(program, draw).shape[0] = draw(st.integers(3, 2**33))


def unknown_type(program, draw):
    a_spec(program, draw).dtype = draw(st.just(0) | st.integers(1000, 2**31 - 1))


def nested_lists(program, draw):
    argument = program.nodes[1].args[0]
    for _ in range(draw(st.integers(2, 300))):
        argument = argument.list.items.add()


def nested_graphs(program, draw):
    node = program.nodes[1]
    for _ in range(draw(st.integers(1, 300))):
        node = node.graphs.add().nodes.add(name="inner", op="aten.neg.default")


FAULTS = [
    *(unknown_op, cycle, dangling_name, dangling_index, repeated_name, absurd_shape),
    *(short_tensor, unknown_type, nested_lists, nested_graphs),
]


@SEEDED
@given(fault=st.sampled_from(FAULTS), data=st.data())
def test_a_program_with_a_fault_is_refused(send, fault, data):
    program = sound()
    fault(program, data.draw)
    assert send(wire(program)) in REFUSED


@SEEDED
@given(data=st.data())
def test_damaged_bytes_load_or_are_refused(send, data):
    damaged = bytearray(wire(sound()))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(damaged) - 1))
        damaged[start : start + 1] = data.draw(st.binary(min_size=1, max_size=1) | st.binary())
    # Damage to a digest or to the version makes a program that is well formed, for another store.
    assert send(bytes(damaged)) in {"OK", "FAILED_PRECONDITION", *REFUSED}


@SEEDED
@given(dtype=st.integers(0, 40), shape=st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20))
def test_inputs_of_another_kind_are_refused(send, dtype, shape):
    specs = [pb.TensorSpec(dtype=dtype, shape=shape)]
    request = rpc.LoadProgramRequest(program=sound(), input_specs=specs)
    assert send(request.SerializeToString()) in ({"OK"} if specs == [spec(2)] else REFUSED)


def lists_of(items):
    return st.lists(items, max_size=2).map(lambda x: pb.Argument(list=pb.ArgumentList(items=x)))


TENSORS, NONE = st.just(tensor("x")), st.just(pb.Argument())
INTEGERS = st.sampled_from([-1, 0, 1, 2, 2**40, -(2**63)]).map(lambda n: pb.Argument(integer=n))
NUMBERS = INTEGERS | st.floats().map(lambda x: pb.Argument(real=x))
SCALARS = TENSORS | NONE | NUMBERS


def of_kind(kind):
    """Arguments that pass for a type in an op's schema, and so reach its lowering."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    if inner:
        return lists_of(of_kind(inner)) if outer == "List" else NONE | of_kind(inner)
    return {"Tensor": TENSORS, "int": INTEGERS, "bool": INTEGERS}.get(kind, NUMBERS)


def outcome_of(channel, op, arguments):
    """The size of the result, or the status. A crash on what torch accepts is INTERNAL."""
    program = scaling(WEIGHT)
    program.nodes[0].CopyFrom(pb.Node(name="y", op=op, args=arguments, results=[spec(2)]))
    try:
        return len(execute(channel, load(channel, program), pair(1, 2)).outputs[0].data)
    except errors.Error as error:
        return error.code


@pytest.fixture
def ops(send, channel):
    return list(channel.call(rpc.GetCapabilitiesRequest(), rpc.GetCapabilitiesResponse).ops)


@SEEDED
@given(data=st.data())
def test_arbitrary_arguments_run_or_get_a_clear_refusal(channel, ops, data):
    op, rest = data.draw(st.sampled_from(ops)), st.lists(SCALARS | lists_of(SCALARS), max_size=3)
    outcome = outcome_of(channel, op, [tensor("x"), *data.draw(rest)])
    assert outcome in (8, "INVALID_ARGUMENT", "OUT_OF_RANGE")


@pytest.mark.slow
@SEEDED
@given(data=st.data())
def test_arbitrary_values_of_the_right_types_crash_no_lowering(channel, ops, data):
    op = data.draw(st.sampled_from([op for op in ops if op.startswith("aten.")]))
    _, name, overload = op.split(".")
    schema = getattr(getattr(torch.ops.aten, name), overload)._schema.arguments
    arguments = [data.draw(of_kind(str(x.type))) for x in schema if not x.kwarg_only]
    assert outcome_of(channel, op, arguments) in (8, "INVALID_ARGUMENT", "OUT_OF_RANGE")


def test_a_junk_reduction_is_none_as_in_eager(channel, ops):
    arguments = [tensor("x"), tensor("x"), pb.Argument(), pb.Argument(integer=-1)]
    program = scaling(WEIGHT)
    op = "aten.binary_cross_entropy.default"
    program.nodes[0].CopyFrom(pb.Node(name="y", op=op, args=arguments, results=[spec(2)]))
    eager = torch.ops.aten.binary_cross_entropy(torch.ones(2), torch.ones(2), None, -1)
    assert execute(channel, load(channel, program), pair(1, 1)).outputs[0] == pair(*eager.tolist())
