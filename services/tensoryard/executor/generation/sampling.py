"""Chooses the next tokens from logits, as transformers' logits processors do.

Every setting is an array, so that one executable serves them all.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest

_NEVER = np.float32(-np.inf)


class Rules(NamedTuple):
    """The settings of a `GenerateRequest`.

    Attributes:
        ends: For each token of the vocabulary, whether it ends a row.
        suppressed: The same, for whether it is never chosen.
        min_length: How many tokens a row must have, with its prompt, before it may end.
    """

    ends: Any
    suppressed: Any
    min_length: Any
    repetition_penalty: Any
    no_repeat_ngram_size: Any
    sample: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, request: GenerateRequest, vocabulary: int) -> "Rules":
        def among(tokens: Iterable[int]) -> Any:
            return np.isin(np.arange(vocabulary), list(tokens))

        def or_one(owner: Any, name: str) -> Any:
            return np.float32(getattr(owner, name) if owner.HasField(name) else 1)

        sampling = request.sampling
        return cls(
            ends=among(request.eos_token_ids),
            suppressed=among(request.suppress_tokens),
            min_length=np.int64(len(request.prompts[0].token_ids) + request.min_new_tokens),
            repetition_penalty=or_one(request, "repetition_penalty"),
            no_repeat_ngram_size=np.int64(request.no_repeat_ngram_size),
            sample=np.bool_(request.HasField("sampling")),
            temperature=or_one(sampling, "temperature"),
            top_k=np.int32(min(sampling.top_k, vocabulary)),
            top_p=or_one(sampling, "top_p"),
            min_p=np.float32(sampling.min_p),
        )


def choose(
    logits: Array, history: Array, real: Array, length: Array, rules: Rules, key: Array
) -> tuple[Array, Array]:
    """The token for each row, and whether the row had no distribution to draw it from.

    Args:
        history: Each row's tokens, of which the first `length` count.
        real: Which of those are no padding.
    """

    def draw(scores: Array) -> tuple[Array, Array]:
        scores = warp(scores, rules)
        with jax.enable_x64(False):  # or it would bring a float64 into the program
            drawn = jax.random.categorical(key, scores)
        return drawn.astype(jnp.int64), ~jnp.isfinite(scores.max(-1))

    def take_best(scores: Array) -> tuple[Array, Array]:
        return scores.argmax(-1), jnp.zeros(len(scores), jnp.bool_)

    scores = penalize(logits.astype(jnp.float32), history, real, length, rules)
    chosen: tuple[Array, Array] = lax.cond(rules.sample, draw, take_best, scores)
    return chosen


def penalize(scores: Array, history: Array, real: Array, length: Array, rules: Rules) -> Array:
    """Applies the settings that hold with and without sampling."""
    slots = jnp.arange(history.shape[1])

    def occurring(where: Array) -> Array:
        rows = jnp.arange(len(history))[:, None]
        tokens = jnp.where(where & (slots < length), history, scores.shape[1])
        return jnp.zeros(scores.shape, jnp.bool_).at[rows, tokens].set(True, mode="drop")

    def discourage_repeats(scores: Array) -> Array:
        penalty = rules.repetition_penalty
        lowered = jnp.where(scores < 0, scores * penalty, scores / penalty)
        return jnp.where(occurring(real), lowered, scores)

    def ban_ngrams(scores: Array) -> Array:
        """Bans each token that once followed what the row now ends with."""

        def narrow(back: Array, follows: Array) -> Array:
            return follows & (jnp.roll(history, back, 1) == history[:, length - back, None])

        size = rules.no_repeat_ngram_size
        anywhere = jnp.broadcast_to(slots >= size - 1, history.shape)
        follows = lax.fori_loop(1, jnp.minimum(size, length), narrow, anywhere)
        return jnp.where(occurring(follows), _NEVER, scores)

    scores = _when(rules.repetition_penalty != 1, discourage_repeats, scores)
    scores = _when(rules.no_repeat_ngram_size > 0, ban_ngrams, scores)
    banned = rules.suppressed | (rules.ends & (length < rules.min_length))
    return jnp.where(banned, _NEVER, scores)


def warp(scores: Array, rules: Rules) -> Array:
    """Applies the settings of sampling. Tokens that are ruled out get minus infinity."""

    def top_k(scores: Array) -> Array:
        return _keep_highest(scores, jnp.ones(scores.shape, jnp.int32), rules.top_k)

    def top_p(scores: Array) -> Array:
        return _keep_highest(scores, jax.nn.softmax(scores), rules.top_p)

    scores = _when(rules.top_k > 0, top_k, scores / rules.temperature)
    scores = _when(rules.top_p < 1, top_p, scores)
    floor = scores.max(-1, keepdims=True) + jnp.log(rules.min_p)
    return jnp.where(scores < floor, _NEVER, scores)


def _when(condition: Array, change: Callable[[Array], Array], scores: Array) -> Array:
    changed: Array = lax.cond(condition, change, lambda same: same, scores)
    return changed


def _keep_highest(scores: Array, weights: Array, wanted: Array) -> Array:
    """Keeps the fewest of each row's highest scores whose weights add up to `wanted`.

    It finds the cutoff bit by bit. Sorting a vocabulary takes far longer, on a TPU and on a CPU.
    """
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | np.uint32(1 << 31))  # ordered as the floats

    def refine(done: Array, cutoff: Array) -> Array:
        higher = cutoff | (np.uint32(1 << 31) >> done.astype(jnp.uint32))
        total = jnp.where(ranks >= higher, weights, 0).sum(-1, weights.dtype, keepdims=True)
        return jnp.where((total >= wanted) & (total > 0), higher, cutoff)

    cutoff = lax.fori_loop(0, 32, refine, jnp.zeros((len(scores), 1), jnp.uint32))
    return jnp.where((ranks >= cutoff) | jnp.isnan(scores), scores, _NEVER)
