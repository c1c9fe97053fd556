"""One attention in the form that all implementations take."""

from dataclasses import dataclass
from typing import NamedTuple

from jax import Array


class Operands(NamedTuple):
    """The tensors of one attention. A group is the query heads that share a head of keys.

    Attributes:
        query: [batch, heads, group, queries, width]
        key: [batch, heads, keys, width]
        value: [batch, heads, keys, value width]
        mask: Boolean or additive, and broadcast to [batch, heads, group, queries, keys].
        seeds: For dropout, two uint32 for each of [batch, heads, group]. So what is dropped does
            not depend on how a mesh splits those.
    """

    query: Array
    key: Array
    value: Array
    mask: Array | None = None
    seeds: Array | None = None


@dataclass(frozen=True)
class Options:
    """The arguments of `scaled_dot_product_attention` that are no tensors."""

    scale: float
    causal: bool = False
    dropout: float = 0
