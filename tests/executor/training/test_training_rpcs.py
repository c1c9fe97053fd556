"""Training from the protos alone, and what a client that gets them wrong is told."""

import struct
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensoryard import errors
from tensoryard.api.executor.v1 import program_pb2
from tensoryard.api.executor.v1 import training_pb2 as pb
from tests.executor import programs
from tests.executor.programs import floats, pair, spec, tensor

WEIGHT = floats(2, 3)


def creation():
    weight = programs.scaling(WEIGHT).weights[0]
    weight.name = "model.w"
    return pb.CreateTrainerRequest(
        trainer_id=uuid.uuid4().hex, state=[{"weight": weight}], optimizer=pb.OPTIMIZER_KIND_SGD
    )


def step():
    """The loss is sum(x * w), so its gradient is x."""
    program = programs.scaling(WEIGHT)
    summed = [tensor("y"), programs.integers(0)]
    program.nodes.add(name="loss", op="aten.sum.dim_IntList", args=summed, results=[spec()])
    asked = [tensor("loss"), {"list": {"items": [tensor("w")]}}, programs.integers()]
    program.nodes.add(name="g", op="tensoryard.grad.default", args=asked, results=[spec(2)])
    program.outputs[0].name = "loss"
    program.outputs.add(name="g")
    return pb.TrainingStep(
        program=program,
        bindings={"w": "model.w"},
        gradients={1: "w"},
        groups={"w": 0},
        accumulate=1,
    )


def prepare(channel, create, load):
    programs.upload(channel, WEIGHT)
    channel.call(create, pb.CreateTrainerResponse)
    request = pb.LoadStepRequest(trainer_id=create.trainer_id, step=load)
    step_id = channel.call(request, pb.LoadStepResponse).step_id
    return pb.RunStepRequest(
        trainer_id=create.trainer_id, step_id=step_id, inputs=[pair(1, 2)], groups=[{"lr": 0.5}]
    )


def weight_of(channel, trainer_id):
    replies = channel.download(pb.ReadStateRequest(trainer_id=trainer_id), pb.ReadStateResponse)
    return struct.unpack("<2f", b"".join(reply.data for reply in replies))


def test_a_step_is_applied_once_however_often_it_is_sent(channel):
    create = creation()
    run = prepare(channel, create, step())
    run.request_id = "first"
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: channel.call(run, pb.RunStepResponse), range(4)))
    assert {(reply.outputs[0].data, reply.progress.step) for reply in replies} == {(floats(8), 1)}
    assert channel.call(create, pb.CreateTrainerResponse).progress.step == 1
    assert weight_of(channel, run.trainer_id) == (1.5, 2)

    run.request_id = "another"
    with pytest.raises(errors.Aborted) as refusal:
        channel.call(run, pb.RunStepResponse)
    assert refusal.value.metadata == {"sequence": "1", "step": "1"}
    assert weight_of(channel, run.trainer_id) == (1.5, 2)
    channel.call(pb.DeleteTrainerRequest(trainer_id=run.trainer_id), pb.DeleteTrainerResponse)


def _grad(load):
    return load.program.nodes[2]


MISTAKES = {
    "trainer_id is not": lambda c, s: setattr(c, "trainer_id", "../x"),
    "optimizer is not set": lambda c, s: c.ClearField("optimizer"),
    "two tensors have one name": lambda c, s: c.state.append(c.state[0]),
    "no tensor 'w'": lambda c, s: setattr(c.state[0].weight, "name", "w"),
    "has 8 bytes": lambda c, s: c.state[0].weight.spec.shape.append(2),
    "no 'model.v'": lambda c, s: s.bindings.update(w="model.v"),
    "no 'model.w' of that type": lambda c, s: s.gradients.update({0: "w"}),
    "updated twice": lambda c, s: s.updated.update({1: "model.w"}),
    "accumulate is 0": lambda c, s: s.ClearField("accumulate"),
    "in none of the groups": lambda c, s: s.groups.update(w=1),
    "no real scalar": lambda c, s: setattr(_grad(s).args[0].tensor, "name", "y"),
    "takes a scalar": lambda c, s: _grad(s).args.pop(),
    "comes twice": lambda c, s: s.program.nodes.append(
        program_pb2.Node(name="h", op=_grad(s).op, args=_grad(s).args, results=[spec(2)])
    ),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_malformed_trainer_or_step_is_refused(channel, text):
    create, load = creation(), step()
    MISTAKES[text](create, load)
    with pytest.raises(errors.InvalidArgument, match=text):
        channel.call(prepare(channel, create, load), pb.RunStepResponse)
    channel.call(pb.DeleteTrainerRequest(trainer_id=create.trainer_id), pb.DeleteTrainerResponse)
