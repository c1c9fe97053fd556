"""A model's traced training steps, bound to a trainer's state."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.api.executor.v1.program_pb2 import Weight
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.program import tensors
from tensoryard.tracing import gradients, recording
from tensoryard.tracing.export import Exported
from tensoryard.tracing.patterns import named_tensors
from tensoryard.tracing.signature import caches


@dataclass
class Step:
    """`id` is empty until the trainer has it."""

    exported: Exported
    message: pb.TrainingStep
    id: str = ""

    @classmethod
    def of(
        cls, exported: Exported, names: Mapping[str, str], given: object, **settings: Any
    ) -> "Step":
        """`names` has the trainer's name for each name of a parameter or buffer."""
        program, paths = exported.program, exported.paths
        message = pb.TrainingStep(program=program, **settings)
        for used in [x.name for x in program.weights] + [x.name for x in program.inputs]:
            if name := names.get(paths.get(used, "")):
                message.bindings[used] = name
        for output, position in enumerate(exported.updates):
            if name := message.bindings.get(program.inputs[position].name):
                message.updated[output] = name
        if any(node.op == gradients.GRAD for node in program.nodes):
            positions = range(len(exported.updates), len(program.outputs))
            for name, output in exported.result.fill(positions, caches(given))[0][
                "gradients"
            ].items():
                if f"model.{name}" in message.updated.values():
                    raise gradients.unsupported(f"changes {name}, which is trained. Freeze it")
                message.gradients[output] = name
        return cls(exported, message)

    def unbound(self, inputs: list[Any]) -> list[Any]:
        """Those of the program's inputs that a call has to send."""
        items, bound = self.exported.program.inputs, self.message.bindings
        return [x for x, item in zip(inputs, items, strict=True) if item.name not in bound]

    def finish(self, inputs: list[torch.Tensor], returned: list[Any], given: object) -> Any:
        """What was traced, with a blank for each output that stayed in the trainer."""
        message, blank, rest, inputs = self.message, torch.empty(0), iter(returned), list(inputs)
        for output in message.updated:
            inputs[self.exported.updates[output]] = blank
        outputs = [
            blank if position in message.updated or position in message.gradients else next(rest)
            for position in range(len(message.program.outputs))
        ]
        return self.exported.finish(inputs, outputs, given)


def state_of(model: torch.nn.Module) -> list[tuple[pb.StateTensor, torch.Tensor]]:
    """Each parameter and buffer once, with its names."""
    found: dict[int, tuple[pb.StateTensor, torch.Tensor]] = {}
    for name, tensor in named_tensors(model).items():
        if id(tensor) in found:
            found[id(tensor)][0].aliases.append(name)
        else:
            found[id(tensor)] = described(name, tensor), tensor
    spans = sorted((*_span(x), entry.weight.name) for entry, x in found.values() if x.numel())
    for (_, end, name), (start, _, other) in itertools.pairwise(spans):
        if start < end:
            raise gradients.unsupported(
                f"has {name} and {other} in the same memory, but as two tensors. To tie them, "
                "assign the same Parameter to both"
            )
    return list(found.values())


def described(name: str, tensor: torch.Tensor) -> pb.StateTensor:
    tensors.check_readable(tensor)
    return pb.StateTensor(weight=Weight(name=name, spec=tensors.spec_of(tensor)))


def rematerialized(model: torch.nn.Module, remat: Any) -> tuple[str, ...]:
    """The submodules that `remat` chooses. True is each layer of the outermost lists of layers."""
    if remat is not True:
        return tuple(recording.choose(model, remat)) if remat else ()
    if blocks := _blocks(model):
        return tuple(blocks)
    raise InvalidArgument(
        Reason.BAD_REQUEST,
        "remat=True found no ModuleList or Sequential. Give it the names or types of submodules.",
    )


def _blocks(module: torch.nn.Module, path: str = "") -> list[str]:
    children = [(f"{path}{name}", child) for name, child in module.named_children()]
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return [name for name, _ in children]
    return [block for name, child in children for block in _blocks(child, f"{name}.")]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
