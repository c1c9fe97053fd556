"""The attention kernels that JAX ships for a TPU and a GPU, and the check before their first use.

No such device runs in this project's tests, so a kernel is trusted only once it has agreed with the
blocked path on the device at hand.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tensoryard.errors import first_line
from tensoryard.executor import metrics
from tensoryard.executor.compiler.lowerings.layers.attention import blocked
from tensoryard.executor.compiler.lowerings.layers.attention.problem import Operands, Options

_log = logging.getLogger(__name__)

_WIDTHS = (64, 128)
_LANES = 128
_LARGEST_BLOCK = 512
# Of the error's norm over the result's. Two right implementations differ by a tenth of this.
_TOLERANCE = 0.04


@dataclass(frozen=True)
class Kernel:
    """A fused attention for one platform.

    Attributes:
        types: Those that it computes in. It takes float32 only where the program allows the
            factors of a product to be rounded.
        function: Takes operands with no seeds. Their mask, if any, is boolean, is shaped
            [batch or 1, queries, keys], includes the causal one, and hides no whole row.
    """

    name: str
    types: tuple[str, ...]
    function: Callable[[Operands, Options], Array]

    def suits(self, given: Operands, options: Options) -> bool:
        query, key, value, mask, seeds = given
        queries, keys = query.shape[-2], key.shape[-2]
        rounds = jax.config.jax_default_matmul_precision == "default"  # type: ignore[attr-defined]
        return (
            query.dtype.name in self.types
            and (query.dtype != jnp.float32 or rounds)
            and seeds is None
            and query.shape[-1] == value.shape[-1] in _WIDTHS
            and queries % _LANES == keys % _LANES == 0
            and (queries == keys or not options.causal)
            and (mask is None or (mask.dtype == jnp.bool_ and mask.shape[1:3] == (1, 1)))
        )


@functools.partial(jax.jit, static_argnums=(0, 2))
def attend(kernel: Kernel, given: Operands, options: Options) -> Array:
    """As `blocked.attend`, for operands that suit the kernel."""
    if given.mask is None:
        return _narrowly(kernel, given, options)
    shape = given.query.shape[-2], given.key.shape[-2]
    mask = jnp.broadcast_to(given.mask[:, 0, 0], (len(given.mask), *shape))
    mask = jnp.tril(mask) if options.causal else mask
    # A kernel gives garbage for a query that sees no key, where torch gives zeros.
    blind = ~mask.any(-1, keepdims=True)
    given = given._replace(mask=mask | (blind & (jnp.arange(shape[1], dtype=jnp.int32) == 0)))
    result = _narrowly(kernel, given, replace(options, causal=False))
    return jnp.where(blind[:, None, None], jnp.zeros_like(result), result)


@contextmanager
def _narrow() -> Iterator[None]:
    """The kernels do not lower with 64-bit types on, or at another precision."""
    with jax.enable_x64(False), jax.default_matmul_precision("default"):
        yield


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def _narrowly(kernel: Kernel, given: Operands, options: Options) -> Array:
    with _narrow():
        return kernel.function(given, options)


def _saving(kernel: Kernel, given: Operands, options: Options) -> Any:
    def of_floats(query: Array, key: Array, value: Array) -> Array:
        return kernel.function(Operands(query, key, value, given.mask), options)

    with _narrow():
        return jax.vjp(of_floats, *given[:3])


def _backward(kernel: Kernel, options: Options, pull: Any, cotangent: Array) -> tuple[Operands]:
    with _narrow():
        return (Operands(*pull(cotangent)),)


_narrowly.defvjp(_saving, _backward)


def splash(given: Operands, options: Options, interpret: bool = False) -> Array:
    """Pallas's splash attention, which skips the blocks that a mask hides."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas  # slow to import

    batch, heads, group, queries, width = given.query.shape
    keys = given.key.shape[-2]
    rows, columns = (int(np.gcd(length, _LARGEST_BLOCK)) for length in (queries, keys))
    sizes = pallas.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )
    fixed = (pallas.CausalMask if options.causal else pallas.FullMask)((queries, keys))

    def one(query: Array, key: Array, value: Array, mask: Array | None) -> Any:
        masks = pallas.MultiHeadMask([fixed] * len(query)) if mask is None else mask[None]
        with jax.ensure_compile_time_eval():  # It branches on a flag that it makes an array of.
            kernel = pallas.make_splash_mha_single_device(
                masks, block_sizes=sizes, interpret=interpret
            )
        return kernel(query, key, value)

    query = given.query.reshape(batch, heads * group, queries, width)
    query = (query.astype(jnp.float32) * options.scale).astype(query.dtype)
    mask, own = given.mask, given.mask is not None and len(given.mask) > 1
    mask = mask if own or mask is None else mask[0]
    result: Array = jax.vmap(one, (0, 0, 0, 0 if own else None))(query, *given[1:3], mask)
    return result.reshape(given.query.shape)


def fused(given: Operands, options: Options, implementation: Any = "cudnn") -> Array:
    """cuDNN's fused attention, which takes the tokens before the heads."""
    batch, heads, group, queries, width = given.query.shape
    query = given.query.reshape(batch, heads * group, queries, width)
    result = jax.nn.dot_product_attention(
        query.swapaxes(1, 2),
        given.key.swapaxes(1, 2),
        given.value.swapaxes(1, 2),
        mask=None if given.mask is None else given.mask[:, None],
        scale=options.scale,
        is_causal=options.causal,
        implementation=implementation,
    )
    return result.swapaxes(1, 2).reshape(given.query.shape)


BY_PLATFORM = {
    "tpu": Kernel("pallas", ("bfloat16", "float32"), splash),
    "gpu": Kernel("cudnn", ("bfloat16", "float16"), fused),
}


@dataclass(frozen=True)
class _Trial:
    """A small attention that takes the same way through a kernel as the one that it stands for."""

    dtype: Any
    batch: int
    group: int
    queries: int
    keys: int
    width: int
    mask_batch: int  # 0 for no mask
    causal: bool


def agrees(kernel: Kernel, given: Operands, options: Options, device: Any) -> bool:
    """Whether the kernel gives the blocked path's results and gradients for such operands."""

    def shortened(length: int) -> int:
        return min(length, 2 * _LARGEST_BLOCK + length % _LARGEST_BLOCK)

    batch, _, group, queries, width = given.query.shape
    trial = _Trial(
        dtype=given.query.dtype,
        batch=min(batch, 2),
        group=min(group, 2),
        queries=shortened(queries),
        keys=shortened(given.key.shape[-2]),
        width=width,
        mask_batch=0 if given.mask is None else min(len(given.mask), 2),
        causal=options.causal,
    )
    with ThreadPoolExecutor(1) as thread:  # This one is tracing, and could run nothing.
        return thread.submit(_passes, kernel, trial, device).result()


def report_fallback(name: str, cause: str) -> None:
    metrics.ATTENTION_FALLBACKS.labels(name).inc()
    _log.warning("attention kernel not used", extra={"kernel": name, "cause": cause})


@functools.lru_cache(maxsize=1024)
def _passes(kernel: Kernel, trial: _Trial, device: Any) -> bool:
    try:
        with jax.default_device(device):
            error = _error(kernel, trial)
        cause = "" if error < _TOLERANCE else f"it differs from the blocked path by {error:.2g}"
    except Exception as failure:  # whatever its library, its compiler or the device objects to
        cause = f"{type(failure).__name__}: {first_line(failure)}"
    if cause:
        report_fallback(kernel.name, f"{cause}, on {trial}")
    return not cause


def _error(kernel: Kernel, trial: _Trial) -> float:
    """The largest relative error, of a plain run and of a differentiated one. It may be NaN."""
    random, options = np.random.default_rng(0), Options(trial.width**-0.5, trial.causal)
    queries = trial.batch, 2, trial.group, trial.queries, trial.width
    keys = trial.batch, 2, trial.keys, trial.width
    *floats, cotangent = (
        random.standard_normal(shape, np.float32).astype(trial.dtype)
        for shape in (queries, keys, keys, queries)
    )
    mask = None
    if trial.mask_batch:  # with blocks that are full, partial and empty, and rows that are blind
        mask = random.random((trial.mask_batch, 1, 1, trial.queries, trial.keys)) < 0.7
        mask[..., : trial.queries // 2, trial.keys // 2 :] = mask[..., 1, :] = False
        mask[..., trial.queries // 2 :, : trial.keys // 2] = True

    def results(implementation: Callable[[Operands, Options], Array]) -> list[Any]:
        def both(floats: Any, mask: Any, cotangent: Any) -> list[Array]:
            def run(*floats: Array) -> Array:
                return implementation(Operands(*floats)._replace(mask=mask), options)

            result, pull = jax.vjp(run, *floats)
            return [run(*floats), result, *pull(cotangent)]

        return [np.asarray(x, np.float32) for x in jax.jit(both)(floats, mask, cotangent)]

    pairs = zip(results(functools.partial(attend, kernel)), results(blocked.attend), strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))
