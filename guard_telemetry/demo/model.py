"""A decoder with random weights and a paged KV cache. It trusts its indices, as real ones do."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    heads: int
    layers: int
    requests: int
    max_tokens: int  # per request

    @property
    def columns(self) -> int:
        return self.max_tokens // BLOCK_TOKENS

    @property
    def blocks(self) -> int:
        return 1 + self.requests * self.columns  # block 0 is nobody's


CPU_SHAPE = Shape(vocabulary=1000, width=64, heads=4, layers=2, requests=4, max_tokens=64)
GPU_SHAPE = Shape(vocabulary=50257, width=768, heads=12, layers=12, requests=32, max_tokens=256)


class Decoder(nn.Module):
    """Takes one token of each request, and gives the logits of the next."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.max_tokens, shape.width)
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        table: torch.Tensor,
        seq_lens: torch.Tensor,
    ) -> torch.Tensor:
        visible = torch.arange(self.shape.max_tokens, device=table.device) < seq_lens[:, None]
        blocks = table * visible[:, ::BLOCK_TOKENS]  # columns that are not in use may hold anything
        hidden = self.tokens(token_ids) + self.positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, slots, blocks, visible[:, None, None])
        logits: torch.Tensor = self.head(self.norm(hidden))
        return logits


def build_decoder(device: torch.device, shape: Shape | None = None) -> Decoder:
    """The same weights every time."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        decoder = Decoder(shape or (GPU_SHAPE if on_gpu else CPU_SHAPE))
    return decoder.to(device, torch.float16 if on_gpu else torch.float32).requires_grad_(False)


class _Layer(nn.Module):
    cache: torch.Tensor  # [block, token in it, key or value, head, channel]

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self._heads = shape.width, shape.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        cache = torch.zeros(shape.blocks, BLOCK_TOKENS, 2, shape.heads, width // shape.heads)
        self.register_buffer("cache", cache)

    def forward(
        self, hidden: torch.Tensor, slots: torch.Tensor, blocks: torch.Tensor, visible: torch.Tensor
    ) -> torch.Tensor:
        projected = self.project(hidden).unflatten(1, (3, self._heads, -1))
        self.cache.flatten(0, 1).index_copy_(0, slots, projected[:, 1:])
        keys, values = self.cache[blocks].flatten(1, 2).permute(2, 0, 3, 1, 4)
        queries = projected[:, 0, :, None]
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible)
        hidden = hidden + self.merge(attended.flatten(1))
        result: torch.Tensor = hidden + self.mlp(hidden)
        return result
