"""Ways to write a q/k norm and a rotation. Any of the one may meet any of the other."""

import torch
import torch.nn.functional as F

from benchmarks.subgraphs import half_split, rms

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def by_hand_layer_norm(x, w, b):
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    return (w.float() * (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5))).to(x.dtype)


def across(norm):
    """The statistics of all heads together."""
    return lambda x, w, b: norm(x.flatten(-2), w.flatten(), b.flatten()).view(x.shape)


def statistic(x):
    return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


# Of x [..., heads, width], and w and b [heads, width]
NORMS = {
    "weight_last": lambda x, w, b: w[0] * rms(x).to(x.dtype),
    "statistic_widened": lambda x, w, b: (x * statistic(x)).to(x.dtype) * w[0],
    "operator": lambda x, w, b: F.rms_norm(x, x.shape[-1:], w[0], 1e-6),
    "power": lambda x, w, b: (x.float() * (x.float().square().mean(-1, True) + 1e-6) ** -0.5 * w[0]).to(x.dtype),
    "zero_centred": lambda x, w, b: (rms(x) * (1 + w[0].float())).to(x.dtype),
    "zero_centred_operator": lambda x, w, b: F.rms_norm(x.float(), x.shape[-1:], w[0].float() + 1, 1e-5).to(x.dtype),
    "no_weight": lambda x, w, b: rms(x).to(x.dtype),
    "statistic_rounded": lambda x, w, b: x * statistic(x).to(x.dtype),
    "layer_norm": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w[0], b[0]),
    "layer_norm_weight_per_head": lambda x, w, b: F.layer_norm(x, x.shape[-1:]) * w + b,
    "layer_norm_by_hand": by_hand_layer_norm,
    "across_heads": across(lambda x, w, b: w * rms(x).to(x.dtype)),
    "across_heads_operator": across(lambda x, w, b: F.rms_norm(x, w.shape, w, 1e-6)),
    "over_two_axes": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
}


def pairs(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def neighbours(x, cos, sin):
    even, odd = pairs(x)
    return (x.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).to(x.dtype)


def half_tables(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., ::2], sin[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def assigned(x, cos, sin):
    (a, b), cos, sin, out = pairs(x), cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def complex_product(x, cos, sin, dtype=F32):
    half = x.shape[-1] // 2
    turn = torch.view_as_complex(torch.stack([cos[..., :half], sin[..., :half]], -1).to(dtype))
    return torch.view_as_real(torch.view_as_complex(x.to(dtype).unflatten(-1, (-1, 2))) * turn).flatten(-2).to(x.dtype)


def matrices(cos, sin):
    return torch.stack([cos, sin], -1).unflatten(-2, (-1, 2)).float()


def matrix_columns(x, cos, sin):
    m, column = matrices(cos, sin), x.float().reshape(*x.shape[:-1], -1, 1, 2)
    return (m[..., 0] * column[..., 0] + m[..., 1] * column[..., 1]).reshape(x.shape).to(x.dtype)


def matrix_sum(x, cos, sin):
    return (matrices(cos, sin) * x.float().reshape(*x.shape[:-1], -1, 1, 2)).sum(-1).reshape(x.shape).to(x.dtype)


def matrix_einsum(x, cos, sin):
    turned = torch.einsum("...ij,...j->...i", matrices(cos, sin), x.float().unflatten(-1, (-1, 2)))
    return turned.flatten(-2).to(x.dtype)


def partners(x):
    return (torch.arange(x.shape[-1], device=x.device) + x.shape[-1] // 2) % x.shape[-1]


def in_place_halves(x, cos, sin):
    split, half = x.unflatten(-1, (2, -1)).float(), x.shape[-1] // 2
    out = split * cos[..., None, :half]
    out[..., :1, :].addcmul_(-sin[..., None, :half], split[..., 1:, :])
    out[..., 1:, :].addcmul_(sin[..., None, :half], split[..., :1, :])
    return out.flatten(-2).to(x.dtype)


def viewed_halves(x, cos, sin):
    a, b = x.unflatten(-1, (2, -1)).unbind(-2)
    return (x.float() * cos + torch.cat([-b, a], -1).float() * sin).to(x.dtype)


def narrow(rotate):
    return lambda x, cos, sin: rotate(x, cos.to(x.dtype), sin.to(x.dtype))


def part(rotate, leading):
    def fn(x, cos, sin):
        width = x.shape[-1] // 8 * 6
        turned = slice(width) if leading else slice(-width, None)
        rotated = rotate(x[..., turned], cos[..., :width], sin[..., :width])
        return torch.cat([rotated, x[..., width:]] if leading else [x[..., :-width], rotated], -1)

    return fn


def per_axis(x, cos, sin):
    return torch.cat(
        [narrow(half_split)(*own) for own in zip(*(t.chunk(2, -1) for t in (x, cos, sin)), strict=True)], -1
    )


def neighbours_to_halves(x, cos, sin):
    return narrow(half_split)(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2), cos, sin)


# Of x, and tables that broadcast to it. Their entries are unrelated, so that reading the wrong one shows.
ROTATIONS = {
    "halves": narrow(half_split),
    "halves_in_fp32": lambda x, cos, sin: half_split(x.float(), cos, sin).to(x.dtype),
    "halves_of_a_view": viewed_halves,
    "half_tables": half_tables,
    "neighbours": neighbours,
    "steps_of_two": narrow(lambda x, c, s: x * c + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * s),
    "assigned": assigned,
    "complex": complex_product,
    "complex_in_fp64": lambda x, cos, sin: complex_product(x, cos, sin, torch.float64),
    "matrix_columns": matrix_columns,
    "matrix_sum": matrix_sum,
    "matrix_product": lambda x, c, s: (matrices(c, s) @ x.float().unflatten(-1, (-1, 2, 1))).flatten(-3).to(x.dtype),
    "matrix_einsum": matrix_einsum,
    "gathered": narrow(lambda x, c, s: x * c + x.gather(-1, partners(x).expand_as(x)) * s),
    "in_place_halves": in_place_halves,
    "leading_part": part(narrow(half_split), leading=True),
    "trailing_part": part(neighbours, leading=False),
    "per_axis": per_axis,
    "neighbours_to_halves": neighbours_to_halves,
    "flipped": narrow(lambda x, c, s: s * x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) + c * x),
    "rolled": narrow(lambda x, c, s: torch.addcmul(x * c, x.roll(x.shape[-1] // 2, -1), s)),
}
