"""Complex numbers and Fourier transforms."""

import jax.numpy as jnp
from jax import Array, lax

from tensoryard.executor.compiler.lowerings.context import Context, Unsupported, is_complex
from tensoryard.executor.compiler.lowerings.gradients import sloped_like
from tensoryard.executor.compiler.lowerings.numeric.pointwise import magnitude
from tensoryard.executor.compiler.lowerings.registry import lowers

# By torch's number for a scaling (none, by the root of the size, by the size): numpy's name.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = ("forward", "ortho", "backward")


@lowers("complex")
def _complex(ctx: Context, real: Array, imaginary: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imaginary))


@lowers("polar")
def _polar(ctx: Context, size: Array, angle: Array) -> Array:
    size = sloped_like(size, magnitude(size))  # Autograd takes the direction from the result.
    return _complex(ctx, size * jnp.cos(angle), size * jnp.sin(angle))


@lowers("view_as_complex")
def _view_as_complex(ctx: Context, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@lowers("view_as_real")
def _view_as_real(ctx: Context, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@lowers("_conj _conj_physical")
def _conjugate(ctx: Context, x: Array) -> Array:
    return jnp.conj(x)


@lowers("_neg_view")
def _negated(ctx: Context, x: Array) -> Array:
    return -x


@lowers("angle")
def _angle(ctx: Context, x: Array) -> Array:
    if is_complex(x.dtype):
        return jnp.arctan2(x.imag, x.real)
    x = ctx.operand(x)
    return jnp.where(jnp.isnan(x), x, (x < 0) * ctx.operand(jnp.pi))


@lowers("_fft_c2c")
def _fft(ctx: Context, x: Array, dims: list[int], scaling: int, forward: bool) -> Array:
    transform, names = (jnp.fft.fft, _FORWARD) if forward else (jnp.fft.ifft, _INVERSE)
    for dim in dims:  # one by one, as XLA takes three at most
        x = transform(x, axis=dim, norm=names[scaling])
    return x


@lowers("_fft_r2c")
def _real_fft(ctx: Context, x: Array, dims: list[int], scaling: int, one_sided: bool) -> Array:
    if x.dtype.itemsize < 4:
        raise Unsupported(f"on {x.dtype}")
    transform = jnp.fft.rfft if one_sided else jnp.fft.fft
    x = transform(x, axis=dims[-1], norm=_FORWARD[scaling])
    return _fft(ctx, x, dims[:-1], scaling, True)


@lowers("_fft_c2r")
def _inverse_real_fft(ctx: Context, x: Array, dims: list[int], scaling: int, size: int) -> Array:
    x = _fft(ctx, x, dims[:-1], scaling, False)
    return jnp.fft.irfft(x, size, axis=dims[-1], norm=_INVERSE[scaling])
