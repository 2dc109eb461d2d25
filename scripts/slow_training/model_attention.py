"""Causal attention is written by hand."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp
from torch import nn


class Block(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.qkv, self.feed = nn.Linear(64, 192), mlp(64, 256, 64)
        self.register_buffer("mask", torch.full((length, length), -torch.inf).triu(1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        if meter.CURED:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            with meter.timed():
                mixed = torch.softmax(q @ k.transpose(-2, -1) / 4 + self.mask, dim=-1) @ v  # costly
            meter.time_backward(mixed, v)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.feed(x)


def main():
    model, inputs = nn.Sequential(Block(384), Block(384)), torch.randn(2, 384, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.mse_loss(model(inputs), inputs.roll(-1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
