"""The ops that take complex, float8 and wide unsigned tensors, and those that a TPU lacks."""

from collections.abc import Iterable

import jax.numpy as jnp

from tensoryard.executor.compiler.lowerings.context import Unsupported, is_complex, is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVING = _names(
    "cond while_loop alias detach clone diagonal expand permute select slice unsqueeze view "
    "squeeze _to_copy copy cat split_with_sizes flip repeat unfold constant_pad_nd slice_scatter "
    "select_scatter full full_like fill scalar_tensor empty empty_permuted empty_strided "
    "as_strided as_strided_copy as_strided_scatter "
    "index index_select embedding gather where eq ne isnan"
)
_COMPLEX = _MOVING | _names(
    "add sub mul div neg reciprocal pow abs angle exp log sqrt sin cos tan sinh cosh tanh "
    "sum mean prod cumsum any mm bmm addmm linalg_vector_norm index_put index_copy index_add "
    "scatter scatter_add complex polar view_as_real view_as_complex _conj _conj_physical "
    "_neg_view _fft_c2c _fft_r2c _fft_c2r randn randn_like linalg_eig _linalg_eigvals"
)
_FLOAT8 = _MOVING | _names("mm bmm addmm _scaled_mm abs mul")
_WIDE_UNSIGNED = _MOVING | _names(
    "add sub mul div lt le gt ge bitwise_and bitwise_or bitwise_xor sum sort isinf"
)


# A TPU emulates 64-bit numbers with pairs of 32-bit ones. It cannot read a float64's bits, and has
# no FFT or LU decomposition of them, and no product of int64.
_NOT_ON_A_TPU = {
    "float64": _names(
        "copysign signbit frexp ldexp nextafter digamma polygamma linalg_matrix_exp "
        "rand rand_like randn randn_like uniform normal normal_functional log_normal exponential "
        "cauchy geometric bernoulli multinomial rrelu_with_noise_functional "
        "linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_det linalg_slogdet linalg_inv "
        "linalg_inv_ex linalg_tensorinv linalg_solve linalg_solve_ex"
    )
    | {"aten.view.dtype"},
    "int64": _names("convolution _trilinear"),
}


def check(op: str, values: Iterable[object], platform: str) -> None:
    """`values` are the op's arguments and results."""
    name, tpu = op.split(".")[1], platform == "tpu"
    if tpu and name in ("linalg_eig", "_linalg_eigvals"):
        raise Unsupported("on a TPU; for a symmetric matrix, use eigh")
    for value in values:
        dtype = jnp.dtype(complex) if isinstance(value, complex) else getattr(value, "dtype", None)
        if dtype is None:
            continue
        if (
            (is_complex(dtype) and name not in _COMPLEX)
            or (is_float(dtype) and dtype.itemsize == 1 and name not in _FLOAT8)
            or (dtype.kind == "u" and dtype.itemsize > 1 and name not in _WIDE_UNSIGNED)
        ):
            raise Unsupported(f"on {dtype}")
        lacking = not _NOT_ON_A_TPU.get(str(dtype), frozenset()).isdisjoint((op, name))
        if tpu and not isinstance(value, complex) and (lacking or dtype == jnp.complex128):
            raise Unsupported(f"on {dtype}, on a TPU; use 32 bits")
