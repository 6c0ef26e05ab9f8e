"""A small DiT block."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.subgraphs import half_split

WIDTH, HEAD = 64, 16
SITES = {"qk_norm_rope": 2, "gated_residual": 1, "rms_norm": 1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.head_norm, self.norm = nn.RMSNorm(HEAD, 1e-6), nn.RMSNorm(WIDTH, 1e-6)

    def forward(self, x, gate, cos, sin):
        q, k, v = (part(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for part in (self.q, self.k, self.v))
        q, k = (half_split(self.head_norm(part), cos, sin) for part in (q, k))
        return self.norm(x + gate * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


def inputs(tokens=10):
    """With over 16 rows, the products stay with the library."""
    return torch.randn(2, tokens, WIDTH), torch.randn(2, 1, WIDTH), torch.randn(tokens, HEAD), torch.randn(tokens, HEAD)
