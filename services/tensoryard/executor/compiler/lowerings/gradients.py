"""Ways to make a lowering differentiate as torch's op does.

JAX and torch agree wherever a function is smooth. They differ at ties and corners, and JAX's
`where` passes a NaN back from the branch that it did not take.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from tensoryard.executor.compiler.lowerings.context import Unsupported, is_float


@jax.custom_jvp
def _first(value: Array, model: Array) -> Array:
    return value


_first.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def sloped_like(value: Array, model: Array) -> Array:
    """`value`, with the gradient of `model`. XLA drops the model unless it is differentiated."""
    if not is_float(value.dtype):
        return value
    return _first(value, jnp.broadcast_to(model, value.shape).astype(value.dtype))


def flat_where(condition: Any, x: Array) -> Array:
    """`x`, which gets no gradient where `condition` holds, not even a NaN."""
    return jnp.where(condition, lax.stop_gradient(x), x)


@jax.custom_jvp
def together(values: Any) -> Any:
    """The same nested values. The backward pass has all their gradients before it uses any."""
    return values


@functools.partial(together.defjvp, symbolic_zeros=True)
def _one_barrier(primals: Any, tangents: Any) -> tuple[Any, Any]:
    slopes, tree = jax.tree.flatten(tangents[0])
    real = {n: x for n, x in enumerate(slopes) if not isinstance(x, SymbolicZero)}
    tied = lax.optimization_barrier(real) if real else {}
    return primals[0], jax.tree.unflatten(tree, [tied.get(n, x) for n, x in enumerate(slopes)])


@jax.custom_jvp
def _refusing(x: Array) -> Array:
    return x


@_refusing.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise Unsupported("its gradient; give it a .detach()ed input")


def without_gradient(values: Any) -> Any:
    """The same nested values, but differentiating through any of them is refused."""

    def guard(x: Any) -> Any:
        return _refusing(x) if isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(guard, values)
