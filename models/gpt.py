"""A small decoder-only language model."""

import torch
from torch import nn
from torch.nn import functional as F

from profiler_kit import ProfkitError, Workload


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, depth: int, width: int, heads: int, seq_len: int, vocab: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Parameter(0.02 * torch.randn(seq_len, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions)))


def build(
    batch_size: int,
    depth: int = 6,
    width: int = 384,
    seq_len: int = 256,
    heads: int | None = None,
    vocab: int = 8192,
) -> Workload:
    heads = heads or max(1, width // 64)
    if width % heads:
        raise ProfkitError(f"A width of {width} does not divide into {heads} heads.", "Set --arg heads=N.")
    text = torch.randint(vocab, (batch_size, seq_len + 1))
    return Workload(
        model=GPT(depth, width, heads, seq_len, vocab),
        batch=(text[:, :-1].contiguous(), text[:, 1:].contiguous()),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
        predict=lambda model, batch: model(batch[0]),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-4),
        tokens_per_step=batch_size * seq_len,
    )
