"""Seeded functions: a few steps from our families, each perhaps perturbed, as source that a failure can print."""

import random
import re

import torch
import torch.nn.functional as F

from benchmarks.subgraphs import rms

from .rotary import BF16, F16, F32, ROTATIONS

# Each maps `x` [batch, tokens, heads, width] to the same shape. `r` is an earlier value. In braces stand new arguments:
# a `whole` tensor, one that is `broadcast` at random, a `row` of weights, and weights for the `channels`, axis 1.
STEPS = [
    "{row} * rms(x).to(x.dtype)",
    "(x * torch.rsqrt(x.float().pow(2).mean(-1, True) + 1e-06) * (1 + {row})).to(x.dtype)",
    "F.rms_norm(x, x.shape[-1:])",
    "rms(x.flatten(2)).reshape(x.shape) * F.silu({whole})",
    "F.layer_norm(x, x.shape[-1:]) * (1 + {broadcast}) + {broadcast}",
    "r + {broadcast} * x",
    "torch.addcmul(x, {broadcast}, {whole})",
    "x * {broadcast} + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * {broadcast}",
    "x * {broadcast} + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * {broadcast}",
    "ROTATIONS[{rotation}](x.contiguous(), {table}, {table})",
    "ROTATIONS[{rotation}](rms(x).contiguous(), {table}, {table})",
    "F.silu(x.clamp(max=1.0)) * (r.clamp(-1.0, 1.0) + 1)",
    "F.silu(F.group_norm(x + r, 1) * {channels})",
    "F.silu(F.normalize(x, dim=1) * 2.0 * {channels})",
    "torch.cat([x[:, :1], r[:, 1:]], 1)",
]
# A constant, an axis, a sign, a cast or an operand, in a step's text
PERTURBATIONS = [
    (r"1e-06|1\.0|2\.0", "0.25"),
    (r"\(1 \+", "(2 +"),
    (r"mean\(-1", "mean(1"),
    (r"mean\(-1", "sum(-1"),
    (r"pow\(2\)", "pow(4)"),
    (r"dim=1", "dim=2"),
    (r" \+ ", " - "),
    (r"\[-x", "[x"),
    (r"\[1\], x", "[0], x"),
    (r"0::2", "1::2"),
    (r"\.float\(\)", ""),
    (r"\.to\(x\.dtype\)", ".float()"),
    (r"F\.silu", "torch.sigmoid"),
    (r"(?<=[(\[ ])x(?=[ ,)])", "r"),
]
# Statements between two steps: views, mutations, second users and stores
BETWEEN = [
    "x = x.transpose(1, 2).contiguous().transpose(1, 2)",
    "x = x.flip({axis})",
    "x = x.roll(1, {axis})",
    "x = x[:, :, :1].expand(x.shape) * 2",
    "x = x.to(r.dtype)",
    "results.append(x)",
    "results.append(x.sum({axis}))",
    "x[:, :1] *= 2",
    "x[..., ::2].mul_(0.5)",
    "x = x.clone(); x[:, 0] = r[:, -1]",
    "cache = {cache}; cache[:, {slots}] = x.to(cache.dtype)",
    "cache = {cache}; cache[:, 1 : 1 + x.shape[1]] = x; results.append(cache.sum(1))",
    "cache = {cache}; results.append(cache[:, :2] * 1); cache.index_copy_(1, {slots}, x.to(cache.dtype))",
    "cache = {cache}; results.append(cache.index_copy(1, {slots}, x.to(cache.dtype)))",
]


def generate(seed):
    """A function, its arguments and its source."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [draw.choice(sizes) for sizes in ((1, 2), (1, 3, 5), (1, 2, 4), (8, 16, 24, 32))]
    dtype, args = draw.choice([BF16, BF16, F16, F32, F32]), []

    def argument(tensor):
        args.append(tensor)
        return f"args[{len(args) - 1}]"

    def floats(*sizes, dtype=dtype):
        dense = torch.randn(sizes).to(dtype)
        layouts = [dense] * 4 + [dense.transpose(0, -1).contiguous().transpose(0, -1)]
        return argument(draw.choice([*layouts, torch.cat([dense, dense], -1)[..., 1 : 1 + sizes[-1]]]))

    fields = {
        "whole": lambda: floats(*shape),
        "broadcast": lambda: floats(*(draw.choice([1, n]) for n in shape[:-1]), shape[-1]),
        "row": lambda: floats(shape[-1], dtype=draw.choice([dtype, F32])),
        "channels": lambda: floats(shape[1], 1, 1),
        "table": lambda: floats(shape[1], 1, shape[-1], dtype=F32),
        "cache": lambda: floats(shape[0], 7, *shape[2:]),
        "slots": lambda: argument(torch.randperm(7)[: shape[1]]),
        "rotation": lambda: repr(draw.choice(list(ROTATIONS))),
        "axis": lambda: str(draw.randrange(4)),
    }
    lines = [f"x = r = {floats(*shape)}", "results = []"]
    for _ in range(draw.randint(1, 4)):
        step = draw.choice(STEPS)
        fitting = [change for change in PERTURBATIONS if re.search(change[0], step)]
        step = re.sub(*draw.choice(fitting), step, count=1) if fitting and draw.random() < 0.5 else step
        lines += [f"x, r = {step}, {draw.choice('xr')}", *draw.sample(BETWEEN, draw.choice([0, 0, 1, 2]))]
    source = "\n    ".join(["def fn(*args):", *lines, "return *results, x"])
    source = re.sub(r"\{(\w+)\}", lambda field: fields[field[1]](), source)
    names = {"torch": torch, "F": F, "rms": rms, "ROTATIONS": ROTATIONS}
    exec(source, names)
    return names["fn"], tuple(args), source
