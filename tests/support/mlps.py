"""Products with a GELU behind them."""

import math

import torch
import torch.nn.functional as F

from benchmarks.models import BF16, randn


def gelu(h):
    return F.gelu(h, approximate="tanh")


def new_gelu(h, cubic=0.044715):
    return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + cubic * torch.pow(h, 3.0))))


def layer(inputs, outputs, dtype=BF16):
    return randn(outputs, inputs, dtype=dtype) / inputs**0.5, randn(outputs, dtype=dtype) / 4


def operands(rows=24, width=64, wide=128, dtype=BF16):
    return randn(2, rows, width, dtype=dtype), *layer(width, wide, dtype)


def activated(x, w, bias):
    return gelu(F.linear(x, w, bias))


def single_block(x, w, bias, attended, down, down_bias, gelu_first=False):
    parts = [attended, activated(x, w, bias)]
    return F.linear(torch.cat(parts[::-1] if gelu_first else parts, -1), down, down_bias)


def block_operands(rows=24, width=64, wide=128, dtype=BF16):
    return *operands(rows, width, wide, dtype), randn(2, rows, width, dtype=dtype), *layer(width + wide, width, dtype)
