"""Ops on each element. Operands are converted first, as JAX promotes types by other rules."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tensoryard.executor.compiler.lowerings.context import (
    Step,
    Unsupported,
    convert,
    is_complex,
    is_float,
    promoted,
)
from tensoryard.executor.compiler.lowerings.gradients import flat_where, sloped_like
from tensoryard.executor.compiler.lowerings.registry import borrow, lowers


def _operands(step: Step, *args: Any) -> list[Any]:
    return [arg if isinstance(arg, str) else step.operand(arg) for arg in args]


def _comparable(step: Step, x: Any, y: Any) -> list[Array]:
    return promoted(x, y)


borrow(
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfinv exp expm1 floor gelu "
    "log log10 log1p log2 mul.Scalar mul.Tensor neg reciprocal relu round rsqrt "
    "sigmoid silu sin sinh sqrt tan tanh trunc "
    "bitwise_and.Scalar bitwise_and.Tensor bitwise_or.Scalar bitwise_or.Tensor "
    "bitwise_xor.Scalar bitwise_xor.Tensor bitwise_not "
    "logical_and logical_not logical_or logical_xor",
    _operands,
)
borrow(
    "eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor "
    "gt.Scalar gt.Tensor ge.Scalar ge.Tensor",
    _comparable,
)
borrow("isinf isnan")


@lowers("add.Scalar add.Tensor")
def _add(step: Step, x: Any, y: Any, alpha: Any) -> Array:
    return step.operand(x) + _scaled(step, y, alpha)


@lowers("sub.Scalar sub.Tensor")
def _sub(step: Step, x: Any, y: Any, alpha: Any) -> Array:
    return step.operand(x) - _scaled(step, y, alpha)


def _scaled(step: Step, y: Any, alpha: Any) -> Array:
    return step.operand(y) if alpha == 1 else step.operand(y) * step.operand(alpha)


def _division(step: Step, x: Any, y: Any) -> tuple[Array, Array]:
    dividend, divisor = step.operand(x), step.operand(y)
    if not jnp.issubdtype(step.dtype, jnp.inexact):
        step.require(jnp.broadcast_to(divisor, step.shape) != 0, "integer division by zero")
    return dividend, divisor


@jax.custom_jvp
def _quotient(x: Array, y: Array) -> Array:
    # XLA would multiply by a constant's reciprocal, and floor(21 / 7) could become 2. It would
    # also turn x / y / z into x / (y * z), which can overflow. The idle choices hide both forms.
    return jnp.where(jnp.isnan(x), x, x / jnp.where(jnp.isnan(x), x, y))


@_quotient.defjvp
def _quotient_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # JAX's rule squares the divisor, which overflows in float32 from 1e-20 on.
    (x, y), (dx, dy) = primals, tangents
    quotient = _quotient(x, y)
    return quotient, dx / y - dy * (quotient / y)


@lowers("div.Scalar div.Tensor div.Scalar_mode div.Tensor_mode")
def _div(step: Step, x: Any, y: Any, mode: str | None = None) -> Array:
    x, y = _division(step, x, y)
    if mode is None:
        return _quotient(x, y)
    if mode == "trunc":
        return jnp.trunc(_quotient(x, y)) if is_float(x.dtype) else lax.div(*_broadcast(x, y))
    if mode != "floor":
        raise Unsupported(f"rounding_mode={mode!r}")
    floored = jnp.floor_divide(x, y)
    return jnp.where(y == 0, x / y, floored) if is_float(x.dtype) else floored


def _broadcast(x: Array, y: Array) -> tuple[Array, Array]:
    x, y = jnp.broadcast_arrays(x, y)
    return x, y


@lowers("fmod.Scalar fmod.Tensor")
def _fmod(step: Step, x: Any, y: Any) -> Array:
    return jnp.fmod(*_division(step, x, convert(y, step.dtype)))


@lowers("remainder.Scalar remainder.Tensor")
def _remainder(step: Step, x: Any, y: Any) -> Array:
    return jnp.remainder(*_division(step, x, convert(y, step.dtype)))


@lowers("pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor")
def _pow(step: Step, x: Any, y: Any) -> Array:
    base = step.operand(x)
    if is_complex(step.dtype):
        whole = not isinstance(y, Array | complex) and y in (-2, -1, 0, 1, 2, 3)
        return base ** int(y) if whole else jnp.power(base, step.operand(y))
    if is_float(step.dtype):
        if isinstance(y, Array) or y == 0:
            return jnp.power(flat_where(y == 0, base), step.operand(y))
        # torch has these shortcuts too, and they differ from pow() at -inf.
        if y in (0.5, -0.5) and step.dtype != jnp.float16:
            return jnp.sqrt(base) if y > 0 else lax.rsqrt(base)
        return base ** int(y) if y in (-2, -1, 2, 3) else jnp.power(base, step.operand(y))
    if step.dtype == jnp.bool_:
        return base | ~step.operand(y)
    if not isinstance(y, Array):
        step.require(y >= 0, "an integer cannot be raised to a negative power")
    # By squaring, over every bit: jnp.power reads only the low six of an integer exponent.
    base, exponent = _broadcast(base, step.operand(y))
    power, square = jnp.ones_like(base), base
    for bit in range(8 * base.dtype.itemsize if isinstance(y, Array) else int(y).bit_length()):
        power, square = jnp.where((exponent >> bit) & 1, power * square, power), square * square
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, power)


def _choice(name: str, choose: Any, beats: Any) -> None:
    @lowers(f"{name}imum")
    def with_nan(step: Step, x: Array, y: Array) -> Array:
        x, y = step.operand(x), step.operand(y)
        model = jnp.where(x == y, (x + y) / 2, jnp.where(beats(x, y), x, y))
        return sloped_like(choose(x, y), model)

    @lowers(f"f{name}")
    def without_nan(step: Step, x: Array, y: Array) -> Array:
        x, y = step.operand(x), step.operand(y)
        return jnp.where(beats(x, y) | jnp.isnan(y), x, y)


_choice("max", jnp.maximum, jnp.greater_equal)
_choice("min", jnp.minimum, jnp.less_equal)


@lowers("erfc")
def _erfc(step: Step, x: Array) -> Array:
    return lax.erfc(step.operand(x))


@lowers("sinc")
def _sinc(step: Step, x: Array) -> Array:
    angle = jnp.pi * flat_where(x == 0, step.operand(x))
    return jnp.where(x == 0, 1, jnp.sin(angle) / angle)


@lowers("sign")
def _sign(step: Step, x: Array) -> Array:
    return (x > 0).astype(jnp.int8) - (x < 0).astype(jnp.int8)  # 0 for NaN, as in torch


@lowers("clamp clamp.Tensor")
def _clamp(step: Step, x: Array, low: Any, high: Any) -> Array:
    x = step.operand(x)
    if low is not None:
        low = step.operand(low)
        model = low if high is None else flat_where(low == step.operand(high), low)
        x = sloped_like(jnp.maximum(x, low), jnp.where(x >= low, x, model))
    if high is not None:
        high = step.operand(high)
        x = sloped_like(jnp.minimum(x, high), jnp.where(x <= high, x, high))
    return x


@lowers("hardtanh")
def _hardtanh(step: Step, x: Array, low: Any, high: Any) -> Array:
    return _clamp(step, flat_where((x == low) | (x == high), x), low, high)


@lowers("hardsigmoid")
def _hardsigmoid(step: Step, x: Array) -> Array:
    return _quotient(_hardtanh(step, step.operand(x) + 3, 0, 6), step.operand(6))


@lowers("hardswish")
def _hardswish(step: Step, x: Array) -> Array:
    return step.operand(x) * _hardsigmoid(step, x)


@lowers("leaky_relu")
def _leaky_relu(step: Step, x: Array, slope: float) -> Array:
    x = step.operand(x)
    return jnp.where(x > 0, x, x * slope)


@lowers("elu")
def _elu(step: Step, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    x = step.operand(x)
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(flat_where(x > 0, x) * input_scale))


@lowers("softplus")
def _softplus(step: Step, x: Array, beta: float, threshold: float) -> Array:
    x = step.operand(x)
    linear = x * beta > threshold
    return jnp.where(linear, x, jnp.log1p(jnp.exp(flat_where(linear, x) * beta)) / beta)


@lowers("where.self")
def _where(step: Step, condition: Array, x: Any, y: Any) -> Array:
    return jnp.where(condition, convert(x, step.dtype), convert(y, step.dtype))


@lowers("_assert_async.msg")
def _assert(step: Step, condition: Array, message: str) -> None:
    step.require(condition, message.rstrip("."))


@lowers("abs")
def _abs(step: Step, x: Array) -> Array:
    return magnitude(x)


def magnitude(x: Array) -> Array:
    return jnp.abs(flat_where(x == 0, x))


def _direct(names: str, function: Any) -> None:
    @lowers(names)
    def lower(step: Step, *args: Any) -> Any:
        return function(*_operands(step, *args))


_direct("copysign.Tensor copysign.Scalar", lambda x, y: jnp.copysign(flat_where(x == 0, x), y))
_direct("atan2", lambda y, x: jnp.arctan2(*(flat_where((x == 0) & (y == 0), z) for z in (y, x))))
_direct("hypot", jnp.hypot)
_direct("exp2", lambda x: jnp.power(2, x))
_direct("gcd", jnp.gcd)
_direct("lcm", jnp.lcm)
_direct("frexp.Tensor", jnp.frexp)
_direct(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar "
    "__lshift__.Tensor __lshift__.Scalar",
    jnp.left_shift,
)
_direct(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor "
    "__rshift__.Scalar",
    jnp.right_shift,
)


@lowers("ldexp.Tensor")
def _ldexp(step: Step, x: Array, exponent: Array) -> Array:
    if is_float(exponent.dtype):
        return step.operand(x) * jnp.power(2, step.operand(exponent))
    return jnp.ldexp(step.operand(x), jnp.clip(exponent.astype(jnp.int64), -4096, 4096))


@lowers("nextafter")
def _nextafter(step: Step, x: Array, towards: Array) -> Array:
    x, towards = convert(x, step.dtype), convert(towards, step.dtype)
    return sloped_like(jnp.nextafter(*lax.stop_gradient((x, towards))), flat_where(x == towards, x))


@lowers("signbit")
def _signbit(step: Step, x: Array) -> Array:
    return jnp.signbit(x) if is_float(x.dtype) else x < 0


@lowers("round.decimals")
def _round(step: Step, x: Array, decimals: int) -> Array:
    x, scale = step.operand(x), step.operand(10.0 ** min(abs(decimals), 308))
    if decimals < 0:
        return jnp.round(_quotient(x, scale)) * scale
    return _quotient(jnp.round(x * scale), scale)
