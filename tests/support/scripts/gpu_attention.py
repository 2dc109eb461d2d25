"""Attention in bf16 on a card. It ends with a call that only the math kernel takes, and prints the kernel that ran."""

import sys

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

torch.manual_seed(0)


class Attention(nn.Linear):
    def forward(self, inputs):
        return scaled_dot_product_attention(*super().forward(inputs).chunk(3, -1), is_causal=True)


model = Attention(64, 192).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
for _ in range(10):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        output = model(torch.randn(2, 2, 128, 64).cuda())
    kernel = output.grad_fn.name()
    output.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
scaled_dot_product_attention(*torch.ones(3, 4, 5, dtype=torch.float64).cuda())
sys.stdout.write(kernel)
