"""The models that the executor's checks run, in plain torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEAD_WIDTH, LAYERS = 512, 128, 64, 2


class Attention(nn.Module):
    """One call of attention. Its operands are parameters, so `grad` gives all their gradients."""

    def __init__(self, tokens: int, mask: str, width: int, key_heads: int) -> None:
        super().__init__()
        # Queries this large make each row attend to few keys, so a misplaced one shows.
        self.query = nn.Parameter(2 * torch.randn(2, 4, tokens, width))
        self.key = nn.Parameter(torch.randn(2, key_heads, tokens, width))
        self.value = nn.Parameter(torch.randn(2, key_heads, tokens, width))
        self.mask: Tensor | None
        if mask == "additive":
            self.mask = nn.Parameter(torch.randn(tokens, tokens))
        elif mask == "boolean":  # Causal and padded on the left, so some rows see no key.
            real = torch.arange(tokens) >= torch.tensor([0, 200]).view(2, 1, 1, 1)
            self.mask = nn.Buffer(real & torch.ones(tokens, tokens, dtype=torch.bool).tril())
        else:
            self.mask = None
        self.causal, self.grouped = mask == "causal", key_heads < 4

    def forward(self) -> Tensor:
        operands = self.query, self.key, self.value, self.mask
        return functional.scaled_dot_product_attention(
            *operands, is_causal=self.causal, enable_gqa=self.grouped
        )


class Block(nn.Module):
    """A layer of `Decoder`: two heads of queries on one of keys, and a gated MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.heads = nn.Linear(WIDTH, WIDTH + 2 * HEAD_WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, cache: Tensor | None, slot: Tensor | None) -> Tensor:
        heads = self.heads(self.first_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, pair, mask = heads[:, :-2], heads[:, -2:], None
        if cache is not None and slot is not None:
            pair = cache.index_copy_(2, slot, pair)
            mask = torch.arange(cache.shape[2])[None] <= slot
        attended = functional.scaled_dot_product_attention(
            query, pair[:, :1], pair[:, 1:], mask, is_causal=mask is None, enable_gqa=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, values = self.up(self.second_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * values)
        return result


class Decoder(nn.Module):
    """A small causal language model. With `caches`, it reads one token into their `slot`."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)  # or its updates would drown in rounding
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(
        self, ids: Tensor, caches: list[Tensor] | None = None, slot: Tensor | None = None
    ) -> Tensor:
        x = self.embedding(ids)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None, slot)
        logits: Tensor = self.head(x)
        return logits


def conv_net(classes: int) -> nn.Module:
    """It is smooth, since at a kink two right answers can have different gradients."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 16, 3, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), target.flatten())
