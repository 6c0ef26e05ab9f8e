"""The ways in which models spell grouped heads, masks and attention, and a seeded mixture of them."""

import math
import random

import torch
import torch.nn.functional as F

from .attention import qkv
from .checking import BF16, F16, F32

sdpa = F.scaled_dot_product_attention

REPEATS = {
    "expand": lambda x, n: x[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2),
    "repeat_interleave": lambda x, n: x.repeat_interleave(n, 1),
    "before_the_transpose": lambda x, n: x.transpose(1, 2).repeat_interleave(n, 2).transpose(1, 2),
    "repeat_and_view": lambda x, n: x[:, :, None].repeat(1, 1, n, 1, 1).flatten(1, 2),
    "stack": lambda x, n: torch.stack([x] * n, 2).flatten(1, 2),
    "index": lambda x, n: x[:, torch.arange(x.shape[1] * n, device=x.device) // n],
    "index_select": lambda x, n: x.index_select(1, torch.arange(x.shape[1], device=x.device).repeat_interleave(n)),
    "folded_into_the_batch": lambda x, n: x.flatten(0, 1).repeat_interleave(n, 0).unflatten(0, (x.shape[0], -1)),
}
OTHER_REPEATS = {
    "tiled": lambda x, n: x.repeat(1, n, 1, 1),
    "rolled": lambda x, n: x.repeat_interleave(n, 1).roll(1, 1),
    "scaled_by_head": lambda x, n: x.repeat_interleave(n, 1) / (1 + torch.arange(x.shape[1] * n).to(x).view(-1, 1, 1)),
}


def places(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)


def with_packed_sequences(i, j):
    """As transformers has it: a sequence ends wherever the positions do not go up by one."""
    sequence = (torch.diff(j, prepend=j[:1] - 1) != 1).cumsum(0)
    return (j <= i) & (sequence[i] == sequence[j])


def ones(i, j):
    return torch.ones(len(i), len(j), dtype=torch.bool, device=i.device)


CAUSAL = {
    "comparison": lambda i, j: j <= i,
    "tril": lambda i, j: ones(i, j).tril(),
    "not_triu": lambda i, j: ~ones(i, j).triu(1),
    "minus_infinity": lambda i, j: torch.full((len(i), len(j)), -math.inf, device=i.device).triu(1),
    "one_minus": lambda i, j: (1.0 - (j < i + 1).float()) * torch.finfo(F16).min,
    "literals": lambda i, j: torch.where(j <= i, *(torch.tensor(fill, device=i.device) for fill in (0.0, -math.inf))),
    "packed": with_packed_sequences,
    "long_window": lambda i, j: (j <= i) & (i - j < len(j)),
}
EMPTY = {
    "ones": ones,
    "zeros": lambda i, j: torch.zeros(1, len(j), device=i.device),
    "in_range": lambda i, j: (i >= 0) & (j < len(j)),
}
UNPROVEN = {
    "one_ahead": lambda i, j: j <= i + 1,
    "no_diagonal": lambda i, j: (j < i) | (j == 0),
    "backwards": lambda i, j: j >= i,
    "window": lambda i, j: (j <= i) & (i - j < len(j) - 1),
    "prefix": lambda i, j: (j <= i) | (j < 3),
    "two_sequences": lambda i, j: with_packed_sequences(i, j) & (i // 7 == j // 7),
    "restarting": lambda i, j: (j <= i) & ((s := (torch.diff(j % 7, prepend=j[:1] - 1) != 1).cumsum(0))[i] == s[j]),
    "mild_fill": lambda i, j: (j > i) * -2.0,
    "truths_as_a_bias": lambda i, j: (j <= i).float(),
    "overflowing_int32": lambda i, j: j.int() * 2**28 <= i.int() * 2**28,
    "overflowing": lambda i, j: (j * 20).to(torch.int8) <= (i * 20).to(torch.int8),
}


def typed(mask, like):
    return mask.to(like.dtype) if mask.is_floating_point() else mask


def written_out(q, k, v, mask=None, fill=None, cap=None, sinks=None):
    """With a `fill`, it replaces the hidden scores. Otherwise the mask is added."""
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    if mask is not None and fill is not None:
        scores = scores.masked_fill(~mask, fill)
    elif mask is not None:
        scores = scores + (mask if mask.is_floating_point() else torch.where(mask, 0, torch.finfo(q.dtype).min).to(q))
    if sinks is None:
        return scores.softmax(-1, dtype=F32).to(q.dtype) @ v
    scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def generate(seed):
    """A function, its arguments and what it was made of."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, group = (draw.choice(sizes) for sizes in ((1, 2), (1, 2), (1, 2, 3)))
    queries = draw.choice([1, 3, 20, 70])
    keys, dtype = queries + draw.choice([0, 0, 130]), draw.choice([BF16, F16, F32])
    repeat_k = draw.choice([*REPEATS, *OTHER_REPEATS])
    repeat_v = draw.choice([repeat_k] * 4 + list(REPEATS))
    rules = CAUSAL | EMPTY | UNPROVEN
    rule, padded = draw.choice([None, *rules]), draw.random() < 0.4
    form = draw.choice([{}, {"fill": torch.finfo(dtype).min}, {"cap": 3.0}, {"sinks": True}, None, None, None])
    inputs = qkv(batch, key_heads * group, key_heads, queries, keys, draw.choice([16, 40]), dtype=dtype)
    padding = torch.arange(keys) >= torch.randint(keys, (batch, 1, 1, 1))

    def fn(q, k, v, padding, sinks):
        k, v = ((REPEATS | OTHER_REPEATS)[name](x, group) for name, x in ((repeat_k, k), (repeat_v, v)))
        mask = typed(rules[rule](*places(q, k)), q) if rule else None
        if padded and (mask is None or mask.dtype == torch.bool):
            mask = padding if mask is None else mask & padding
        if form is None:
            return sdpa(q, k, v, mask)
        fits = mask is not None and mask.dtype == torch.bool
        options = {"sinks": sinks} if "sinks" in form else form if fits or "cap" in form else {}
        return written_out(q, k, v, mask, **options)

    described = f"{[x.shape for x in inputs]} {dtype} {repeat_k} {repeat_v} {rule} {padded=} {form}"
    return fn, (*inputs, padding, torch.randn(key_heads * group).to(dtype)), described


def grouped(q, k, v, mask=None, attend=sdpa, **options):
    group = q.shape[1] // k.shape[1]
    return attend(q, *(REPEATS["expand"](x, group) for x in (k, v)), mask, **options)
