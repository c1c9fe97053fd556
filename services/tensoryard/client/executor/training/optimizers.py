"""A `torch.optim` optimizer as a trainer reads it, and writes it back."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.tracing import internals

_KINDS = {SGD: pb.OPTIMIZER_KIND_SGD, Adam: pb.OPTIMIZER_KIND_ADAM, AdamW: pb.OPTIMIZER_KIND_ADAM}
_NUMBERS = ("lr", "weight_decay", "momentum", "dampening", "eps")
_FLAGS = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")


class LocalOptimizer:
    """The user's optimizer, which a `Trainer` reads on each step so that schedulers take effect."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        # A subclass may have any other `step`.
        if type(optimizer) not in _KINDS:
            raise _refusal(f"{type(optimizer).__name__}. Use torch.optim's SGD, Adam or AdamW")
        self.kind, self._optimizer = _KINDS[type(optimizer)], optimizer
        self._parameters = dict(model.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self.positions()
        self.groups()

    @property
    def state(self) -> object:
        """Another object after `load_state_dict`."""
        return self._optimizer.state

    def positions(self) -> dict[str, int]:
        """The group of each parameter."""
        found = {}
        for position, group in enumerate(self._optimizer.param_groups):
            for parameter in group["params"]:
                if (name := self._names.get(id(parameter))) is None:
                    raise _refusal(
                        f"a parameter of shape {list(parameter.shape)} that is not in the model. "
                        "Make what is trained, the loss too if need be, a part of the model"
                    )
                if parameter.is_complex():
                    raise _refusal(f"the complex parameter {name}. Keep its two parts apart")
                found[name] = position
        return found

    def trained(self, positions: Mapping[str, int]) -> tuple[str, ...]:
        return tuple(name for name in positions if self._parameters[name].requires_grad)

    def groups(self) -> list[pb.ParameterGroup]:
        for hook in internals.step_hooks(self._optimizer):
            raise _refusal(f"the step hook {getattr(hook, '__name__', hook)}. Remove it")
        return [_message(group) for group in self._optimizer.param_groups]

    def note_step(self) -> None:
        internals.note_step(self._optimizer)

    def slots(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What it has learned so far, under a trainer's names."""
        for name, state in self._states():
            for slot, value in state.items():
                if slot != "step" and value is not None:
                    yield f"optimizer.{name}.{slot}", value

    def updates(self) -> dict[str, int]:
        return {
            name: int(state.get("step", state.get("momentum_buffer") is not None))
            for name, state in self._states()
        }

    def take(self, tensors: Mapping[str, torch.Tensor], updates: Mapping[str, int]) -> None:
        """Replaces its state with a trainer's."""
        self._optimizer.state.clear()
        for key, value in tensors.items():
            name, _, slot = key.removeprefix("optimizer.").rpartition(".")
            if key.startswith("optimizer.") and updates.get(name):
                parameter = self._parameters[name]
                self._optimizer.state[parameter][slot] = value.to(parameter.device)
                if self.kind == pb.OPTIMIZER_KIND_ADAM:
                    self._optimizer.state[parameter]["step"] = torch.tensor(float(updates[name]))

    def settings(self) -> list[dict[str, Any]]:
        """The groups as JSON, with their parameters' names."""
        known = {*_NUMBERS, *_FLAGS, "betas", "initial_lr"}
        return [
            {key: _plain(value) for key, value in group.items() if key in known}
            | {"params": [self._names[id(parameter)] for parameter in group["params"]]}
            for group in self._optimizer.param_groups
        ]

    def adopt(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Takes the result of an earlier `settings`, as `load_state_dict` would."""
        if [group["params"] for group in settings] != [g["params"] for g in self.settings()]:
            message = (
                "The snapshot has other parameter groups, so the optimizer keeps its settings."
            )
            warnings.warn(message, stacklevel=3)
            return
        for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
            for key, value in saved.items():
                if key != "params":
                    group[key] = tuple(value) if key == "betas" else value

    def _states(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((self._names[id(p)], state) for p, state in self._optimizer.state.items())


def _message(group: Mapping[str, Any]) -> pb.ParameterGroup:
    if group.get("differentiable"):
        raise _refusal("differentiable=True. Turn it off")
    settings: dict[str, Any] = {key: float(group[key]) for key in _NUMBERS if key in group}
    settings |= {key: bool(group[key]) for key in _FLAGS if key in group}
    beta1, beta2 = map(float, group.get("betas", (0, 0)))
    return pb.ParameterGroup(beta1=beta1, beta2=beta2, **settings)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [float(item) for item in value]
    return value if isinstance(value, bool) else float(value)


def _refusal(what: str) -> InvalidArgument:
    return InvalidArgument(Reason.UNSUPPORTED_OPTIMIZER, f"A trainer cannot take {what}.")
