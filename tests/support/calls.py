"""Calls of every op, chosen to reach each kernel and each branch of its addressing."""

import ast
import dataclasses
from dataclasses import dataclass, field

import torch

from fuse_kernels.ir import images
from fuse_kernels.ir.nodes import CORE, Value, number
from fuse_kernels.ir.text import _Reader, text_of
from fuse_kernels.ops.group_norm.op import GroupNorm
from fuse_kernels.ops.images import Images
from fuse_kernels.ops.rowwise import Rows, RowsInPlace
from fuse_kernels.sizes import channels_last, dense_strides

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LAST4, LAST5, FIRST5 = channels_last(4), channels_last(5), [0, 1, 2, 3, 4]
AFFINE_SILU = "bf16(x * a + b); bf16(silu(x))"
L2_SILU = "bf16(x / max(sqrt(sum(x * x, j)), 1e-12)); bf16(x * 9.75); bf16(x * a); bf16(silu(x))"
LAYER_NORM = "x - sum(x, j) / n; x * rsqrt(sum(x * x, j) / n + 1e-05) * a + b; silu(x)"


@dataclass
class Call:
    """A short way to write an op on images.

    `before` and `after` are values of a row program, joined by `;`, each of which gives the next its `x`. The operands
    are `a`, `b` and so on, `j` runs over the channels and `n` counts them. With `groups`, the core lies between.
    """

    x: torch.Tensor
    operands: list
    before: str = ""
    after: str = ""
    groups: int | None = None
    eps: float = 1e-5
    dtype: torch.dtype | None = None
    order: list = field(default_factory=list)
    sum_order: list = field(default_factory=list)
    history: torch.Tensor | None = None
    pad: list = field(default_factory=list)
    pad_modes: str = ""
    tail: int = 0
    tail_order: list = field(default_factory=list)
    repeats: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    per_frame: bool = False

    @property
    def op(self):
        shape, inputs, dtype = self.x.shape, [self.x, *self.operands], self.dtype or self.x.dtype
        reader = _Reader([])
        reader.rows = {"j": images.variables(shape)[1]}
        loads = [images.load(f"x{place}", tensor.shape, shape) for place, tensor in enumerate(inputs)]
        reader.named = dict(zip("xabcdef", loads, strict=False)) | {"n": number(shape[1])}

        def after(statements):
            for statement in ast.parse(statements).body:
                reader.named["x"] = reader.value(statement.value)
            return reader.named["x"]

        total = after(self.before)
        reader.named["x"] = total if self.groups is None else Value(CORE, total)
        result = after(self.after)
        history = self.history is not None and images.History(f"x{len(inputs)}", *[self.history.shape[2]] * 2)
        program = images.program(
            shape,
            images.Output(result, dtype, self.order or range(len(shape))),
            self.sum_order and images.Output(total, self.x.dtype, self.sum_order),
            self.tail_order and images.Output(result, dtype, self.tail_order),
            *(self.tail, self.repeats, history, self.pad, self.chunks, self.per_frame),
        )
        arguments = (inputs + [self.history] * bool(history), *text_of(program), self.pad, self.pad_modes)
        if self.groups is None:
            return Images("channel_norm", *arguments)
        return GroupNorm("group_norm", *arguments, self.groups, self.eps)


def image(*shape, order=None, dtype=BF16):
    """Every channel has a mean of its own, so that mixing up groups shows."""
    values = torch.randn(shape) + torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    strides = dense_strides(shape, order or range(len(shape)))
    return torch.empty_strided(shape, strides, dtype=dtype, device=values.device).copy_(values)


def per_channel(x, count=2, dtype=None):
    return [torch.randn(x.shape[1], *[1] * (x.ndim - 2)).to(dtype or x.dtype) for _ in range(count)]


def group_norm(x, groups, **more):
    return Call(x, per_channel(x), **{"after": AFFINE_SILU, "groups": groups} | more)


def with_neighbours(call):
    """A bias, a residual with a bias of its own and a time embedding, with their sum as a result."""
    x = call.x
    embedding = torch.randn(*x.shape[:2], *[1] * (x.ndim - 2)).to(x.dtype)
    operands = [*per_channel(x, 4), torch.randn_like(x), embedding]
    before = "bf16(x + c); bf16(x + bf16(e + d)); bf16(x + f)"
    return dataclasses.replace(call, operands=operands, before=before, sum_order=call.order or list(range(x.ndim)))


def streaming(call, frames=2, **more):
    history = image(*call.x.shape[:2], frames, *call.x.shape[3:], order=[0, 2, 1, 3, 4])
    more = {"pad": [0, 0, 1, 1, 1, 1], "pad_modes": "zzz", "tail": 2, "tail_order": FIRST5} | more
    return dataclasses.replace(call, history=history, order=LAST5, **more)


def l2(x, **more):
    return Call(x, per_channel(x), after=L2_SILU, **more)


def layer_norm(x):
    return Call(x, per_channel(x), after=LAYER_NORM)


def modulated(x, shape):
    operands = [*per_channel(x), image(*shape), image(*shape, dtype=F32)]
    after = "bf16(x * a + b); bf16(x * bf16(1.0 + c)); x + d; x * sigmoid(x)"
    return Call(x, operands, after=after, dtype=F32, groups=4)


GROUP_NORMS = {
    "rank_2": lambda: group_norm(image(5, 24), 3),
    "rank_3": lambda: group_norm(image(2, 12, 37), 4),
    "channels_first": lambda: group_norm(image(2, 30, 8, 10), 3),
    "channels_last": lambda: group_norm(image(2, 320, 7, 9, order=LAST4), 32, order=LAST4),
    "odd_groups": lambda: group_norm(image(1, 21, 6, 11, order=LAST4), 7, order=LAST4),
    "instance": lambda: group_norm(image(2, 6, 9, 9, order=LAST4), 6),
    "one_wide_group": lambda: group_norm(image(2, 600, 3, 5, order=LAST4), 1, order=LAST4),
    "transposing": lambda: group_norm(image(1, 64, 9, 16), 32, order=LAST4),
    "strided": lambda: group_norm(image(2, 20, 7, 19)[:, 3:19, 1:, ::2], 4),
    "broadcast_input": lambda: group_norm(image(2, 16, 1, 1).expand(2, 16, 5, 6), 2),
    "fp16": lambda: group_norm(30 * image(2, 16, 9, 8, dtype=F16), 4, after="fp16(x * a + b); x / (1.0 + exp(neg(x)))"),
    "fp32": lambda: group_norm(image(2, 16, 9, 8, dtype=F32), 4, after="x * a + b", eps=0.5),
    "large_mean": lambda: group_norm(image(1, 16, 20, 20, dtype=F32, order=LAST4) + 300, 4, after="x * a + b"),
    "per_sample": lambda: modulated(image(3, 16, 5, 6), (3, 16, 1, 1)),
    "per_frame": lambda: modulated(image(2, 8, 3, 5, 6, order=LAST5), (1, 8, 3, 1, 6)),
    "per_pixel": lambda: modulated(image(2, 8, 5, 6), (2, 1, 5, 6)),
    "neighbours": lambda: with_neighbours(group_norm(image(2, 40, 9, 9, order=LAST4), 4, order=LAST4)),
    "sum_unused": lambda: dataclasses.replace(with_neighbours(group_norm(image(2, 8, 9, 9), 4)), sum_order=[]),
    "replicate": lambda: group_norm(
        image(2, 32, 3, 4, 5, order=LAST5), 8, order=LAST5, pad=[2, 0, 1, 1, 1, 1], pad_modes="eee"
    ),
    "chunks": lambda: with_neighbours(group_norm(image(2, 16, 5, 3, 4, order=LAST5), 4, order=LAST5, chunks=[2, 1, 2])),
    "chunks_streaming": lambda: streaming(group_norm(image(2, 8, 4, 3, 5), 2, chunks=[3, 1])),
    "chunks_modulated": lambda: dataclasses.replace(modulated(image(2, 8, 3, 5, 6), (1, 8, 3, 1, 6)), chunks=[1, 2]),
    "each_frame": lambda: with_neighbours(
        group_norm(image(2, 16, 3, 3, 4, order=LAST5), 4, order=LAST5, per_frame=True, pad=[2, 0] * 3, pad_modes="ezr")
    ),
    "each_frame_streaming": lambda: streaming(group_norm(image(1, 8, 3, 3, 5), 2, per_frame=True)),
    "each_frame_of_videos_streaming": lambda: streaming(group_norm(image(3, 8, 4, 3, 5), 2, per_frame=True)),
    "streaming": lambda: streaming(group_norm(image(1, 32, 3, 4, 8, order=LAST5), 8)),
}
OTHERS = {
    "views_that_triton_confuses": lambda: Call(
        image(2, 8, 3, 2, order=LAST4),
        [image(1, 8, 1, 2, order=LAST4)],
        after="x * rsqrt(sum(x * x, j)) * a",
        order=LAST4,
    ),
    "l2_channels_first": lambda: l2(image(2, 96, 2, 5, 7)),
    "l2_channels_last": lambda: l2(image(2, 96, 2, 5, 7, order=LAST5), order=LAST5),
    "l2_neighbours": lambda: with_neighbours(l2(image(1, 24, 2, 5, 7, order=LAST5), order=LAST5)),
    "l2_zero_pad": lambda: l2(image(2, 40, 2, 3, 4, order=LAST5), order=LAST5, pad=[2, 0, 1, 1, 1, 1], pad_modes="zzz"),
    "l2_reflect": lambda: l2(image(2, 5, 4, 6), pad=[3, 1, 0, 2], pad_modes="rr"),
    "l2_mixed_pad": lambda: l2(image(1, 8, 3, 4, 5), order=LAST5, pad=[2, 1, 1, 2, 1, 0], pad_modes="erz"),
    "l2_streaming": lambda: streaming(with_neighbours(l2(image(2, 96, 4, 4, 8, order=LAST5), order=LAST5))),
    "l2_first_frame": lambda: streaming(l2(image(1, 32, 1, 4, 4, order=LAST5)), 1, pad=[1, 0, 1, 1, 1, 1]),
    "l2_all_frames": lambda: streaming(l2(image(1, 32, 3, 4, 4, order=LAST5)), tail=0, pad_modes="eee"),
    "layer_norm_odd": lambda: layer_norm(image(2, 77, 9, dtype=F32) + 50),
    "layer_norm_rank_2": lambda: layer_norm(image(3, 1100, dtype=F16)),
    "layer_norm_too_wide_for_registers": lambda: layer_norm(image(2, 16500, 2, dtype=F32, order=[0, 2, 1])),
    "l2_clamped": lambda: Call(image(2, 9, 5, 7), [], after="bf16(x / min(max(sqrt(sum(x * x, j)), 3.5), 4.5))"),
    "upsample": lambda: Call(image(2, 40, 3, 5, order=LAST4), [], order=LAST4, repeats=[2, 2]),
    "upsample_sum": lambda: with_neighbours(Call(image(2, 8, 3, 5), [], repeats=[3, 2])),
    "upsample_causal": lambda: Call(
        image(1, 32, 2, 3, 4, order=LAST5),
        [],
        order=LAST5,
        history=image(1, 32, 1, 6, 8, order=LAST5),
        pad=[2, 0, 1, 1, 1, 1],
        pad_modes="eee",
        repeats=[2, 2, 2],
    ),
    "empty_batch": lambda: group_norm(image(0, 8, 3, 3), 2, pad=[1, 1, 1, 1], pad_modes="zz"),
}
CALLS = GROUP_NORMS | OTHERS


def add_layer_norm(rows, width):
    program = f"""y0 = empty(bf16, [n0, {width}], [0, 1])
y1 = empty(bf16, [n0, {width}], [0, 1])
for h in rows(n0):
    total = bf16(x0[h, j{width}] + x1[h, j{width}])
    centred = total - sum(total, j{width}) / {width}
    y0[h, j{width}] = total
    y1[h, j{width}] = centred * rsqrt(sum(centred * centred, j{width}) / {width} + 1e-05) * x2[j{width}]"""
    return Rows(
        "test",
        [(torch.randn(shape) + 1).to(BF16) for shape in ((rows, width), (rows, width), (width,))],
        program,
        [rows],
    )


def head_rotation(tokens, heads, width, turned, halves, across, dtype=BF16):
    """An RMSNorm of each head or of all, then a rotation of the leading channels."""
    j, rest, name = f"j{turned // 2}", f"j{width - turned}", {BF16: "bf16", F16: "fp16", F32: "fp32"}[dtype]
    runs = [(j, j), (f"{j} + {turned // 2}", j)] if halves else [(f"2 * {j}", j), (f"2 * {j} + 1", j)]
    runs += [(f"{rest} + {turned}", rest)] * (turned < width)
    squares = " + ".join(f"sum(x0[i, h, {at}] * x0[i, h, {at}], {over}{', h' * across})" for at, over in runs)
    a, b, *others = (f"{name}(x0[i, h, {at}] * r * x1[h, {at}])" for at, _ in runs)
    cos, sin = (f"x2[i, {at}]" for at, _ in runs[:2])
    values = [f"{a} * {cos} - {b} * {sin}", f"{b} * {cos} + {a} * {sin}", *others]
    lines = [f"r = rsqrt(({squares}) / {width * (heads if across else 1)} + 1e-06)"]
    lines += [f"y0[i, h, {at}] = {value}" for (at, _), value in zip(runs, values, strict=True)]
    head = f"y0 = empty({name}, [{tokens}, {heads}, {width}], [0, 1, 2])\nfor i, h in rows({tokens}, {heads}):"
    inputs = [
        torch.randn(tokens, heads, width).to(dtype),
        torch.randn(heads, width).to(dtype),
        torch.randn(tokens, turned),
    ]
    return Rows("test", inputs, "\n    ".join([head, *lines]), [])


def cache_write():
    program = "for h in rows(n0):\n    y0[wrap(x1[h], 5), j8] = 2.0 * x0[h, j8]"
    return RowsInPlace("test", [torch.randn(3, 8), torch.tensor([4, -5, 2])], program, [3], [torch.zeros(5, 8)])


ROW_CALLS = {"rows": lambda: add_layer_norm(3, 8), "rows_in_place": cache_write}
