"""Seeded functions that read and write one cache through many views, with sites of ours among their statements."""

import random
import re

import torch
import torch.nn.functional as F

from benchmarks.subgraphs import half_split, rms
from fuse_kernels import fused_inplace_qknorm_rope

# `c` is the cache, [batch, slots, heads, width]. `n` slots are read or written at a time. In braces stand: a slot `at`
# which they may start, a tensor of `slots`, the same as `rows` of the flat cache, a `read`, and new arguments.
CACHES = ["{cache}"] * 5 + [
    "{pool}[1]",
    "{cache}.clone()",
    "{cache} * 2",
    "torch.zeros_like({cache})",
    "{turned}.transpose(1, 2)",
]
READS = [
    "c[:, {at} :][:, :n]",
    "c[:, {at} :][:, :n].clone()",
    "c.clone()[:, {at} :][:, :n]",
    "c[:, {slots}]",
    "c.index_select(1, {slots})",
    "c.flatten(0, 1)[{rows}].unflatten(0, (-1, n))",
    "c.flatten(2)[:, {slots}].unflatten(2, c.shape[2:])",
    "c.unfold(1, n, 1)[:, {at}].movedim(-1, 1)",
    "c.view(integers)[:, {at} :][:, :n].view(c.dtype)",
    "c.view(torch.uint8)[:, {slots}].view(c.dtype)",
    "c.split(n, 1)[1]",
    "c.flip(1)[:, :n]",
    "c[:, {at}, None].expand(-1, n, -1, -1)",
    "c.detach()[:, ::2][:, :n]",
    "other[:, {at} :][:, :n]",
    *["{fresh}"] * 6,
    *["x"] * 2,
]
SITES = [
    "half_split({read}, {table}, {table})",
    "half_split({weight} * rms({read}).to(c.dtype), {table}, {table})",
    "half_split(F.layer_norm({read}, c.shape[-1:]), c[0, :n, :1], {table})",
    "F.rms_norm({read}, c.shape[-1:], {weight})",
    "F.rms_norm({read}, c.shape[-1:], c[0, {at}, 0])",
    "{read} + {weight} * {read}",
]
STORES = [
    "c[:, {at} :][:, :n] = x",
    "c[:, -n:] = x",
    "c[:, {slots}] = x",
    "c.index_copy_(1, {slots}, x)",
    "c.view(-1, *c.shape[2:])[{rows}] = x.flatten(0, 1)",
    "c.scatter_(1, {slots}[:, None, None].expand(x.shape), x)",
    "c[0, {slots}] = x[-1]",
    "c = c.index_copy(1, {slots}, x)",
    "other[:, {slots}] = x",
    "c[:, {slots}] = x; other[:, {slots}] = {read}.clone()",  # In eager, a source that overlaps is read as it is written.
]
DIRECT = "fused_inplace_qknorm_rope(c[0, :n], other[0, -n:], {weight}, {weight}, {angles}, {slots}, is_neox=True)"
OTHERS = [
    "c.copy_(c.roll({shift}, {axis}))",
    "c.copy_(c.flip({axis}))",
    "c.add_(c.flip({axis}))",
    "c[:, :-n] = c[:, n:].clone()",
    "c[:, 1:] = c[:, :-1].clone()",
    "c[:, 1:] = c[:, :-1] * 0.5",
    "c.copy_(torch.cat([c[:, n:], {read}], 1))",
    "c[:, {slots}] = c[:, {slots}]",
    "c[:, {slots}] = c[:, :n].clone()",
    "c[:, torch.arange(n, device=c.device) + 1] = c[:, :n] * 2",
    "c.index_add_(1, {slots}, {read}.clone())",
    "c.scatter_(1, {slots}[:, None, None].expand(x.shape), {read}.clone())",
    "c.view(integers)[:, 1:] = c.view(integers)[:, :-1].clone()",
    "c.mul_(0.5)",
    "c[:, :n, :, :n] = c[:, :n, :, :n].transpose(1, 3).clone()",
    "c.copy_(c.unflatten(3, (4, 4, -1)).transpose(3, 4).clone().flatten(3))",
    "c.copy_(c.unflatten(3, (4, 4, -1)).transpose(3, 4).softmax(4).flatten(3))",
    "c.copy_(torch.view_as_real(torch.view_as_complex(c.unflatten(3, (-1, 2)))).flatten(3).roll(1, 1))",
    "results.append(c.repeat(1, 1, 1, 1))",
    "c[:, {at}].zero_()",
    "old = c.clone(); c.copy_(other); other.copy_(old)",
    "other.copy_(c.roll(1, 1))",
    "results.append(c.roll(1, {axis}) * 2)",
    "results.append(c.view(integers).flip(1).view(c.dtype) * 2)",
    "results.append({read} * 2)",
    "results.append(c.clone())",
    "results.append(c.index_copy(1, {slots}, x)); c.zero_()",
    "results.append(c[:, {at} :] * 1)",
    "results.append(c.sum({axis}))",
    "results.append(c @ {matrix})",
]


def generate(seed):
    """A function, its arguments and its source."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, n, heads, width = (draw.choice(sizes) for sizes in ((1, 2), (2, 3, 4), (1, 2, 4), (16, 32)))
    slots, dtype, args = 2 * n + draw.randrange(4), draw.choice([torch.float32] * 3 + [torch.float16]), []

    def argument(tensor):
        args.append(tensor)
        return f"args[{len(args) - 1}]"

    def floats(*shape, dtype=dtype):
        return argument(torch.randn(shape).to(dtype))

    def filled(text):
        return re.sub(r"\{(\w+)\}", lambda field: fields[field[1]](), text)

    fields = {
        "cache": lambda: floats(batch, slots, heads, width),
        "pool": lambda: floats(2, batch, slots, heads, width),
        "turned": lambda: floats(batch, heads, slots, width),
        "fresh": lambda: floats(batch, n, heads, width),
        "table": lambda: floats(n, 1, width),
        "angles": lambda: floats(slots, width, dtype=torch.float32),
        "weight": lambda: floats(width),
        "matrix": lambda: floats(width, 8),
        "slots": lambda: argument(torch.randperm(slots)[:n].clone()),
        "rows": lambda: argument(torch.randperm(batch * slots)[: batch * n].clone()),
        "read": lambda: filled(draw.choice(READS)),
        "at": lambda: str(draw.randrange(slots - n + 1)),
        "shift": lambda: draw.choice(["1", "-n"]),
        "axis": lambda: draw.choice("1113"),
    }
    integers = torch.int32 if dtype == torch.float32 else torch.int16
    lines = [
        f"c, other, x = {draw.choice(CACHES)}, {{cache}}, {{fresh}}",
        f"n, integers, results = {n}, {integers}, []",
    ]
    for _ in range(draw.choice([1, 1, 2])):
        lines += draw.sample(OTHERS, draw.choice([0, 0, 1]))
        site = [f"x = {draw.choice(SITES)}", *draw.sample(OTHERS, draw.random() < 0.15), draw.choice(STORES)]
        lines += site if draw.random() < 0.9 else [DIRECT]
        lines += draw.sample(OTHERS, draw.choice([0, 1, 1, 2]))
    returned = draw.choice(["", ", x"]) + ", c * 1" * ("c = c." in "".join(lines) or "}, {cache}" not in lines[0])
    source = filled("\n    ".join(["def fn(*args):", *lines, f"return [*results{returned}]"]))
    names = {"torch": torch, "F": F, "rms": rms, "half_split": half_split}
    names["fused_inplace_qknorm_rope"] = fused_inplace_qknorm_rope
    exec(source, names)
    return names["fn"], tuple(args), source
