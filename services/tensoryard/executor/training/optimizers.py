"""The update rules of `torch.optim`'s SGD, Adam and AdamW.

What torch computes from Python floats, such as bias corrections, is computed here from Python
floats too, and reaches the device as a row of numbers. So a new learning rate compiles nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tensoryard.api.executor.v1 import training_pb2 as pb
from tensoryard.errors import InvalidArgument, Reason
from tensoryard.executor.compiler.lowerings.context import working_type

SLOTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
ROW_LENGTH = 8


@dataclass(frozen=True)
class Rule:
    """The update rule of one parameter group, as a step compiles it. `slots` name its state."""

    adam: bool
    slots: tuple[str, ...]
    maximize: bool
    nesterov: bool
    decoupled: bool

    @classmethod
    def of(cls, kind: int, group: pb.ParameterGroup) -> "Rule":
        numbers = group.lr, group.weight_decay, group.momentum, group.dampening, group.eps
        betas = group.beta1, group.beta2
        if not (all(map(math.isfinite, numbers)) and all(0 <= beta < 1 for beta in betas)):
            raise InvalidArgument(
                Reason.BAD_REQUEST,
                f"A parameter group has lr {group.lr} and betas {betas}. Every setting must be "
                "finite, and betas at least 0 and under 1.",
            )
        adam = kind == pb.OPTIMIZER_KIND_ADAM
        slots = SLOTS[1 : 3 + group.amsgrad] if adam else SLOTS[: group.momentum != 0]
        return cls(adam, slots, group.maximize, group.nesterov, group.decoupled_weight_decay)

    def row(self, group: pb.ParameterGroup, updates: int) -> list[float]:
        """The numbers for a parameter whose slots have been updated this often."""
        decay = 1 - group.lr * group.weight_decay if self.decoupled else group.weight_decay
        if self.adam:
            first, second = (1 - beta ** (updates + 1) for beta in (group.beta1, group.beta2))
            moments = [1 - group.beta1, group.beta2, 1 - group.beta2]
            return [group.lr / first, decay, *moments, math.sqrt(second), group.eps, 0]
        # torch's first momentum is the gradient itself, undamped.
        kept, added = (group.momentum, 1 - group.dampening) if updates else (0, 1)
        return [group.lr, decay, kept, added, group.momentum, 0, 0, 0]

    def apply(
        self, row: jax.Array, parameter: jax.Array, gradient: jax.Array, slots: list[jax.Array]
    ) -> list[jax.Array]:
        """The new parameter, and then the new slots."""
        dtype = working_type(parameter.dtype)
        rate, decay, *rest = row.astype(dtype)
        value, gradient, *slots = (x.astype(dtype) for x in (parameter, gradient, *slots))
        gradient = -gradient if self.maximize else gradient
        if self.decoupled:
            value *= decay
        else:
            gradient += decay * value
        direction, slots = (self._adam if self.adam else self._sgd)(rest, gradient, slots)
        return [x.astype(parameter.dtype) for x in (value - rate * direction, *slots)]

    def _sgd(self, row: list[Any], gradient: Any, slots: list[Any]) -> tuple[Any, list[Any]]:
        if not slots:
            return gradient, []
        kept, added, momentum = row[:3]
        buffer = kept * slots[0] + added * gradient
        return gradient + momentum * buffer if self.nesterov else buffer, [buffer]

    def _adam(self, row: list[Any], gradient: Any, slots: list[Any]) -> tuple[Any, list[Any]]:
        first_share, beta2, second_share, correction, eps = row[:5]
        first = slots[0] + first_share * (gradient - slots[0])
        second = beta2 * slots[1] + second_share * gradient * gradient
        slots = [first, second, *(jnp.maximum(largest, second) for largest in slots[2:])]
        return first / (jnp.sqrt(slots[-1]) / correction + eps), slots


def clip(gradients: list[jax.Array], value: float, norm: float) -> tuple[list[jax.Array], Any]:
    """As torch's `clip_grad_value_` and then `clip_grad_norm_`, with what the second returns."""
    if value:
        gradients = [jnp.clip(gradient, -value, value) for gradient in gradients]
    if not norm:
        return gradients, None
    wide = [gradient.astype(working_type(gradient.dtype)) for gradient in gradients]
    total = jnp.sqrt(sum(jnp.sum(gradient * gradient) for gradient in wide))
    scale = jnp.minimum(norm / (total + 1e-6), 1)
    return [gradient * scale.astype(gradient.dtype) for gradient in wide], total
