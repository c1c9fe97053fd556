"""Random ops. They draw from the call's seed: the distributions are torch's, the numbers not."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from tensoryard.executor.compiler.lowerings.context import (
    Step,
    Unsupported,
    convert,
    defaults_like,
    is_complex,
    is_float,
    working_type,
)
from tensoryard.executor.compiler.lowerings.registry import lowers

_LARGEST_EXACT_RATE = 2**24


def _draw(step: Step, distribution: Any, dtype: Any = None, shape: Any = None) -> Array:
    """By default, in the result's shape and working type. That of an integer is float32."""
    if dtype is None:
        dtype = (
            working_type(step.dtype)
            if is_float(step.dtype) or is_complex(step.dtype)
            else jnp.float32
        )
    key = step.flow.key()
    with defaults_like(np.zeros((), dtype).real.dtype):
        drawn: Array = distribution(key, step.shape if shape is None else shape, dtype)
    return drawn


@lowers("rand rand_like")
def _rand(step: Step, _: Any) -> Array:
    # In the result's own type, because rounding to it afterwards could give 1.
    return _draw(step, random.uniform, step.dtype)


@lowers("uniform")
def _uniform(step: Step, x: Array, low: float, high: float) -> Array:
    drawn = (low + (high - low) * _draw(step, random.uniform)).astype(step.dtype)
    return jnp.where(drawn == convert(high, step.dtype), convert(low, step.dtype), drawn)


@lowers("randn randn_like")
def _randn(step: Step, _: Any) -> Array:
    return _draw(step, random.normal)


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def _normal(step: Step, mean: Any, deviation: Any, *_: Any) -> Array:
    step.require(deviation >= 0, "a standard deviation is negative")
    drawn = step.operand(mean) + step.operand(deviation) * _draw(step, random.normal)
    return lax.stop_gradient(drawn)


@lowers("normal_functional")
def _normal_like(step: Step, x: Array, mean: float, deviation: float) -> Array:
    return _normal(step, mean, deviation)


@lowers("log_normal")
def _log_normal(step: Step, x: Array, mean: float, deviation: float) -> Array:
    return jnp.exp(_normal(step, mean, deviation))


@lowers("exponential")
def _exponential(step: Step, x: Array, rate: float) -> Array:
    return _draw(step, random.exponential) / rate


@lowers("cauchy")
def _cauchy(step: Step, x: Array, median: float, scale: float) -> Array:
    return median + scale * _draw(step, random.cauchy)


@lowers("geometric")
def _geometric(step: Step, x: Array, p: float) -> Array:
    step.require(0 < p <= 1, "a probability is outside 0 to 1")
    mean_wait = -1 / math.log1p(-p) if 0 < p < 1 else 0
    return jnp.floor(_draw(step, random.exponential) * mean_wait) + 1


@lowers("poisson")
def _poisson(step: Step, rate: Array) -> Array:
    step.require(rate >= 0, "a Poisson rate is negative")
    rate, key = lax.stop_gradient(step.operand(rate)), step.flow.key()
    # JAX draws in 32 bits. For a rate beyond those, the normal distribution is as good.
    with defaults_like(jnp.float32):
        drawn = random.poisson(
            key, jnp.minimum(rate.astype(jnp.float32), _LARGEST_EXACT_RATE), step.shape
        )
    far = jnp.round(rate + jnp.sqrt(rate) * _draw(step, random.normal, jnp.float32))
    return jnp.where(rate > _LARGEST_EXACT_RATE, far, drawn)


@lowers("randint.low")
def _randint(step: Step, low: int, high: int, _: Any) -> Array:
    step.require(low < high, "randint needs low < high")
    return random.randint(step.flow.key(), step.shape, low, high, jnp.int64)


@lowers("randint")
def _randint_below(step: Step, high: int, shape: Any) -> Array:
    return _randint(step, 0, high, shape)


@lowers("randint_like randint_like.low_dtype")
def _randint_like(step: Step, x: Array, *bounds: int) -> Array:
    return _randint(step, bounds[0] if len(bounds) > 1 else 0, bounds[-1], x)


@lowers("randperm")
def _randperm(step: Step, _: int) -> Array:
    return random.permutation(step.flow.key(), step.shape[0])


@lowers("bernoulli bernoulli.p bernoulli.Tensor")
def _bernoulli(step: Step, x: Array, p: Any = None) -> Array:
    p = x if p is None else p
    step.require((p >= 0) & (p <= 1), "a probability is outside 0 to 1")
    dtype = working_type(p.dtype) if isinstance(p, Array) else jnp.float32
    return _draw(step, random.uniform, dtype) < convert(p, dtype)


@lowers("native_dropout")
def _dropout(step: Step, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = _draw(step, random.uniform, jnp.float32) < 1 - p
    return step.operand(x) * kept * (0 if p == 1 else 1 / (1 - p)), kept


@lowers("multinomial")
def _multinomial(step: Step, weights: Array, count: int, replacement: bool) -> Array:
    if not is_float(weights.dtype):
        raise Unsupported(f"on {weights.dtype}")
    weights = weights.astype(working_type(weights.dtype))
    step.require(jnp.isfinite(weights) & (weights >= 0), "a weight is negative, infinite or NaN")
    step.require(weights.sum(-1) > 0, "the weights sum to zero")
    logits = jnp.log(weights)
    if replacement:
        noise = _draw(step, random.gumbel, logits.dtype, (*step.shape, logits.shape[-1]))
        return jnp.argmax(logits[..., None, :] + noise, -1)
    noisy = logits + _draw(step, random.gumbel, logits.dtype, logits.shape)
    return jnp.argsort(noisy, descending=True)[..., :count]


@lowers("rrelu_with_noise_functional")
def _rrelu(step: Step, x: Array, noise: Array, low: Any, high: Any, training: bool) -> list[Array]:
    slopes = low + (high - low) * (_draw(step, random.uniform) if training else 0.5)
    slopes = jnp.where(x <= 0, step.operand(slopes), 1)
    return [step.operand(x) * slopes, slopes if training else noise]
