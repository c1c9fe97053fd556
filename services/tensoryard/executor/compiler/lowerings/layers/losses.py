"""The losses whose decomposition would have another gradient than torch's, or lose a check."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from tensoryard.executor.compiler.lowerings.context import Context
from tensoryard.executor.compiler.lowerings.gradients import sloped_like
from tensoryard.executor.compiler.lowerings.registry import lowers

_MEAN, _SUM = 1, 2


def _reduced(losses: Array, reduction: int) -> Array:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


@lowers("binary_cross_entropy")
def _binary_cross_entropy(
    ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    ctx.same_type(x, target)
    ctx.require((x >= 0) & (x <= 1), "a probability is outside 0 to 1")
    ctx.require((target >= 0) & (target <= 1), "a target is outside 0 to 1")
    x, target = ctx.operand(x), ctx.operand(target).reshape(x.shape)
    p, t = lax.stop_gradient((x, target))
    losses = (t - 1) * jnp.maximum(jnp.log1p(-p), -100) - t * jnp.maximum(jnp.log(p), -100)
    model = x * ((p - t) / jnp.maximum((1 - p) * p, 1e-12)) + target * jnp.log((1 - p) / p)
    losses = sloped_like(losses, model)
    return _reduced(losses if weight is None else losses * ctx.operand(weight), reduction)


@lowers("multilabel_margin_loss_forward")
def _multilabel_margin(ctx: Context, x: Array, target: Array, reduction: int) -> list[Array]:
    x, target = jnp.atleast_2d(ctx.operand(x), target)
    ctx.require((target >= -1) & (target < x.shape[1]), "a target is out of range")
    listed = jnp.cumsum(target < 0, 1) == 0  # A -1 ends a row's labels.
    is_label = ((target[..., None] == jnp.arange(x.shape[1])) & listed[..., None]).any(1)
    gaps = jax.nn.relu(1 - jnp.take_along_axis(x, target, 1)[..., None] + x[:, None])
    losses = jnp.where(listed[..., None] & ~is_label[:, None], gaps, 0).sum(1).mean(1)
    return [
        _reduced(losses, reduction).reshape(ctx.shape),
        is_label.reshape(ctx.results[1].shape),
    ]
