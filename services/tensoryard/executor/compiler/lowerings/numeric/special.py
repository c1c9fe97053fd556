"""Special functions. Those that XLA lacks are summed from their series."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from tensoryard.executor.compiler.lowerings.context import (
    Context,
    Unsupported,
    convert,
    defaults_like,
    nan_where,
)
from tensoryard.executor.compiler.lowerings.control import MAX_ITERATIONS
from tensoryard.executor.compiler.lowerings.gradients import flat_where, without_gradient
from tensoryard.executor.compiler.lowerings.registry import lowers

_TERMS = 40
_FAR = 12.0  # from here on, Hankel's expansion is more exact than the power series


def _function(name: str, function: Callable[..., Array], smooth: bool = False) -> None:
    """`smooth` says that the function's gradient is torch's."""

    @lowers(name)
    def lower(ctx: Context, *args: Any) -> Array:
        operands = jnp.broadcast_arrays(*map(ctx.operand, args))
        with defaults_like(ctx.dtype):
            return function(*(operands if smooth else without_gradient(operands)))


def _polynomial(coefficients: Any, x: Array) -> Array:
    """The coefficients start with the constant one."""
    return jnp.polyval(jnp.asarray(np.array(coefficients, np.float64)[::-1]), x, unroll=1)


def _series(coefficients: Any, x: Array, low: float, high: float) -> Array:
    """A polynomial between two ends, by Clenshaw's sum. Its own terms would cancel in float32."""
    power = np.polynomial.Polynomial(coefficients)
    chebyshev = power.convert([low, high], np.polynomial.Chebyshev).coef.astype(x.dtype)
    x = (2 * x - (low + high)) / (high - low)

    def add(sums: tuple[Array, Array], term: Any) -> tuple[tuple[Array, Array], None]:
        return (term + 2 * x * sums[0] - sums[1], sums[0]), None

    (last, before), _ = lax.scan(add, (jnp.zeros_like(x), jnp.zeros_like(x)), chebyshev[::-1])
    return last - x * before


def _hankel(order: float, x: Array) -> tuple[Array, Array]:
    """The Bessel functions J and Y, far from zero."""
    a = np.cumprod([1] + [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, 24)])
    p, q = _polynomial(a[::2], -1 / x**2), _polynomial(a[1::2], -1 / x**2) / x
    phase, size = x - (order / 2 + 0.25) * math.pi, jnp.sqrt(2 / math.pi / x)
    cos, sin = jnp.cos(phase), jnp.sin(phase)
    return size * (p * cos - q * sin), size * (p * sin + q * cos)


def _bessel(order: int, x: Array) -> tuple[Array, Array]:
    """J and Y of order 0 or 1, for x >= 0."""
    terms = np.array([1 / math.factorial(k) / math.factorial(k + order) for k in range(_TERMS)])
    digamma = np.cumsum([-np.euler_gamma] + [1 / k for k in range(1, _TERMS + 1)])
    near = functools.partial(_series, x=-(x**2) / 4, low=-(_FAR**2) / 4, high=0)
    j = (x / 2) ** order * near(terms)
    rest = near(terms * (digamma[:_TERMS] + digamma[order : order + _TERMS]))
    y = (2 * jnp.log(x / 2) * j - (x / 2) ** order * rest - (2 / x if order else 0)) / math.pi
    far_j, far_y = _hankel(order, x)
    return jnp.where(x > _FAR, far_j, j), jnp.where(x == 0, -jnp.inf, jnp.where(x > _FAR, far_y, y))


def _scaled_k(order: float, x: Array) -> Array:
    """exp(x) K(x), as the integral of exp(x - x cosh t) cosh(order t), by the trapezoid rule."""
    width = 2 * jnp.arcsinh(jnp.sqrt(20 / x)) / 128

    def add(i: Array, total: Array) -> Array:
        t = i * width
        return total + jnp.exp(-2 * x * jnp.sinh(t / 2) ** 2) * jnp.cosh(order * t)

    total = lax.fori_loop(1, 129, add, jnp.full_like(x, 0.5))
    return jnp.where(x == 0, jnp.inf, jnp.where(x == jnp.inf, 0, total * width))


def _airy(x: Array) -> Array:
    even = np.cumprod([1] + [1 / (3 * k * (3 * k - 1)) for k in range(1, _TERMS)])
    odd = np.cumprod([1] + [1 / (3 * k * (3 * k + 1)) for k in range(1, _TERMS)])
    near = _series(even, x**3, -(7**3), 2**3) / (3 ** (2 / 3) * math.gamma(2 / 3))
    near -= x * _series(odd, x**3, -(7**3), 2**3) / (3 ** (1 / 3) * math.gamma(1 / 3))
    z, root = 2 / 3 * jnp.abs(x) ** 1.5, jnp.sqrt(jnp.abs(x))
    j, y = _hankel(1 / 3, z)
    right = root / math.sqrt(3) / math.pi * _scaled_k(1 / 3, z) * jnp.exp(-z)
    return jnp.where(x > 2, right, jnp.where(x < -7, root / 2 * (j - y / math.sqrt(3)), near))


def _hurwitz(s: Array, q: Array) -> Array:
    """The sum of (q + k) ** -s. XLA's is exact only for positive q, so the rest is reflected."""
    shifted = q - jnp.floor(q)
    before = jnp.where(s % 2 == 0, 1, -1) * (lax.zeta(s, 1 - shifted) - lax.zeta(s, 1 - q))
    negative = jnp.where(s == jnp.floor(s), before + lax.zeta(s, shifted), jnp.nan)
    value = jnp.where(q <= 0, jnp.where(q == jnp.floor(q), jnp.inf, negative), lax.zeta(s, q))
    return jnp.where(s == 1, jnp.inf, jnp.where(s < 1, jnp.nan, value))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


@lowers("polygamma")
def _polygamma(ctx: Context, n: int, x: Array) -> Array:
    if not 0 <= n <= 170:
        raise Unsupported("an order outside 0 to 170")
    x = ctx.operand(x)
    if n == 1:
        # At these poles eager returns a large number that is all rounding error.
        ctx.require((x >= 0) | (x != jnp.floor(x)), "trigamma of a negative integer is undefined")
    with defaults_like(ctx.dtype):
        if n == 0:
            return _digamma(x)
        factor = ctx.operand((-1.0) ** (n + 1) * math.factorial(n))
        return factor * _hurwitz(jnp.full_like(x, n + 1), without_gradient(x))


def _erfcx(x: Array) -> Array:
    series = np.cumprod([1] + [-(2 * k - 1) / 2 for k in range(1, 12)])
    far, near = flat_where(x <= 10, x), flat_where(x > 10, x)
    tail = _polynomial(series, 1 / far**2) / (far * math.sqrt(math.pi))
    return jnp.where(x > 10, tail, jnp.exp(near**2) * lax.erfc(near))


def _log_ndtr(x: Array) -> Array:
    left, right = (flat_where(other, x / math.sqrt(2)) for other in (x >= -1, x < -1))
    return jnp.where(x < -1, jnp.log(_erfcx(-left) / 2) - left**2, jnp.log1p(-lax.erfc(right) / 2))


def _ndtri(p: Array) -> Array:
    return jnp.where((p >= 0) & (p <= 1), special.ndtri(p), jnp.nan)


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    value = lax.igammac(a, x) if upper else lax.igamma(a, x)
    value = jnp.where(jnp.isnan(a) | jnp.isnan(x), jnp.nan, value)
    value = jnp.where((a == 0) | (x == jnp.inf), float(not upper), value)
    value = jnp.where((x == 0) | (a == jnp.inf), float(upper), value)
    undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | ((a == jnp.inf) & (x == jnp.inf))
    return jnp.where(undefined, jnp.nan, value)


_function("lgamma", lax.lgamma, smooth=True)
_function("digamma", _digamma, smooth=True)
_function("igamma", lambda a, x: _incomplete_gamma(a, x, upper=False))
_function("igammac", lambda a, x: _incomplete_gamma(a, x, upper=True))
_function("special_zeta", _hurwitz)
_function("special_erfcx", _erfcx, smooth=True)
_function("special_log_ndtr", _log_ndtr, smooth=True)
_function("special_ndtri", _ndtri, smooth=True)
_function("special_i0e", lax.bessel_i0e, smooth=True)
_function("special_i1e", lax.bessel_i1e, smooth=True)
_function("special_bessel_j0", lambda x: _bessel(0, jnp.abs(x))[0])
_function("special_bessel_j1", lambda x: _bessel(1, jnp.abs(x))[0] * jnp.sign(x))
_function("special_bessel_y0", lambda x: _bessel(0, x)[1])
_function("special_bessel_y1", lambda x: _bessel(1, x)[1])
_function("special_modified_bessel_k0", lambda x: _scaled_k(0, x) * jnp.exp(-x))
_function("special_modified_bessel_k1", lambda x: _scaled_k(1, x) * jnp.exp(-x))
_function("special_scaled_modified_bessel_k0", lambda x: _scaled_k(0, x))
_function("special_scaled_modified_bessel_k1", lambda x: _scaled_k(1, x))
_function(
    "special_spherical_bessel_j0", lambda x: jnp.where(jnp.isinf(x), 0, jnp.sinc(x / math.pi))
)
_function("special_airy_ai", _airy)


# In the result's type, so that they overflow where eager does.
@lowers("i0 special_modified_bessel_i0")
def _i0(ctx: Context, x: Array) -> Array:
    x = flat_where(x == 0, ctx.operand(x))
    return jnp.exp(jnp.abs(x)) * lax.bessel_i0e(x)


@lowers("special_i1 special_modified_bessel_i1")
def _i1(ctx: Context, x: Array) -> Array:
    return jnp.exp(jnp.abs(ctx.operand(x))) * lax.bessel_i1e(ctx.operand(x))


def _orthogonal(
    name: str, first: Callable[[Array], Array], following: Callable[..., Array], shift: bool = False
) -> None:
    """`first(x)` has degree 1. `following(x, k, p, q)` has k + 1, if p has k - 1 and q has k."""

    @lowers(f"special_{name}")
    def lower(ctx: Context, x: Array, n: Array) -> Array:
        x, n = jnp.broadcast_arrays(ctx.operand(x), convert(n, jnp.int64))
        x = without_gradient(x + x - 1 if shift else x)
        ctx.require(n <= MAX_ITERATIONS, f"a degree is over the limit of {MAX_ITERATIONS}")

        def advance(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            p, q = pair
            return q, jnp.where(k < n, following(x, k.astype(x.dtype), p, q), q)

        highest = jnp.minimum(n.max(initial=0), MAX_ITERATIONS)
        _, value = lax.fori_loop(1, highest, advance, (jnp.ones_like(x), first(x)))
        if "hermite" in name:  # torch gives up here
            value = nan_where(n > (128 if x.dtype == jnp.float32 else 512), value)
        return jnp.where(n < 0, 0, jnp.where(n == 0, 1, value))


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: x + x,
    "v": lambda x: x + x - 1,
    "w": lambda x: x + x + 1,
}.items():
    for _prefix in ("", "shifted_"):
        _name = f"{_prefix}chebyshev_polynomial_{_kind}"
        _orthogonal(_name, _first, lambda x, k, p, q: (x + x) * q - p, shift=bool(_prefix))
_orthogonal("hermite_polynomial_h", lambda x: x + x, lambda x, k, p, q: (x + x) * q - 2 * k * p)
_orthogonal("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * q - k * p)
_orthogonal(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1),
)
_orthogonal(
    "legendre_polynomial_p",
    lambda x: x,
    lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1),
)
