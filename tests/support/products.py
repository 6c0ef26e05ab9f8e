"""Programs with products of a few rows. Each builder gives a function and its arguments."""

import random
import re

import torch
import torch.nn.functional as F

from benchmarks.models import BF16, randn

FP8 = torch.float8_e4m3fn


def matrix(*shape, dtype=BF16):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


@torch.library.custom_op("matvec_tests::fetch", mutates_args=())
def fetch(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


fetch.register_fake(torch.empty_like)


def rms(x, weight):
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def feed_forward(rows=1, width=64, inner=96, dtype=BF16):
    def fn(x, weight, gate, up, down):
        y = rms(x, weight)
        return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)

    weights = (matrix(*shape, dtype=dtype) for shape in ((inner, width), (inner, width), (width, inner)))
    return fn, (randn(rows, 1, width, dtype=dtype), randn(width, dtype=dtype), *weights)


def projections(rows=1, width=64):
    """The residual sum is needed too."""

    def fn(x, residual, weight, q, k, v, bias):
        h = residual + x
        y = F.layer_norm(h, h.shape[-1:], weight)
        return h, F.linear(y, q, bias), F.linear(y, k), F.linear(y, v)

    weights = (matrix(count, width) for count in (48, 16, 16))
    return fn, (randn(rows, width), randn(rows, width), randn(width), *weights, randn(48))


def clamped_and_packed(rows=2, width=64):
    """The gate and the up projection take turns in one weight, which is stored by columns."""

    def fn(x, weight, bias):
        both = torch.addmm(bias, x, weight)
        gate, up = both[:, ::2].clamp(max=1), both[:, 1::2].clamp(-1, 1)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    return fn, (randn(rows, width), matrix(80, width).T.contiguous(), randn(80))


def capped_logits(width=64):
    """Only the last token's norm is computed."""

    def fn(x, weight, head):
        return (torch.tanh(F.linear(rms(x[:, -1:], weight), head) / 3) * 3).float()

    return fn, (randn(1, 5, width), randn(width), matrix(100, width))


def modulations(width=64):
    """Two layers of a DiT. The second's product is far behind the first's."""

    def fn(x, time, *weights):
        for weight in weights:
            shift, scale = F.linear(F.silu(time), weight)[:, None].chunk(2, -1)
            x = (F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift).cumsum(1)
        return x

    return fn, (randn(1, 20, width), randn(1, width), matrix(2 * width, width), matrix(2 * width, width))


def experts(tokens=1, width=64, inner=32, chosen=(5, -2, 5, 0, 1)):
    def fn(x, gate_up, down, chosen, routing):
        ids = chosen.flatten()
        gate, up = torch.bmm(gate_up[ids], x.repeat_interleave(chosen.shape[1], 0)[..., None])[..., 0].chunk(2, -1)
        results = torch.bmm(down[ids], (F.silu(gate) * up)[..., None])[..., 0] * routing.reshape(-1, 1)
        return x + results.view(*chosen.shape, -1).sum(1)

    ids = torch.stack([torch.tensor(chosen).roll(token) for token in range(tokens)])
    return fn, (randn(tokens, width), matrix(6, 2 * inner, width), matrix(6, width, inner), ids, randn(*ids.shape))


def int8(rows=1, width=64):
    def fn(x, weight, scale):
        return x @ weight.T.to(x.dtype) * scale.to(x.dtype)

    return fn, (randn(rows, width), torch.randint(-128, 128, (40, width), dtype=torch.int8), torch.rand(40) / 500)


def fp8(rows=3, width=64):
    def fn(x, weight, scale):
        return F.linear(x, (weight.float() * scale).to(x.dtype))

    return fn, (randn(rows, width), (50 * torch.randn(40, width)).to(FP8), torch.rand(40, 1) / 400)


def weight_is_a_view():
    """Its rows are not its own width apart, and it starts between two vectors."""
    return lambda x, wide: F.gelu(F.linear(x, wide[1::2, 3:259])), (randn(1, 256), matrix(30, 300))


def residual_in_place(width=512):
    """Every program reads all of the stream that the step overwrites."""

    def fn(x, weight, mix):
        x += F.linear(rms(x, weight), mix)
        return x.sum()

    return fn, (randn(1, width), randn(width), matrix(width, width))


PRODUCTS = {
    "feed_forward": feed_forward,
    "ragged": lambda: feed_forward(3, 202, 37),
    "six_rows_in_fp32": lambda: feed_forward(6, 40, 33, torch.float32),
    "several_chunks_in_fp16": lambda: feed_forward(1, 2100, 32, torch.float16),
    "projections": projections,
    "projections_of_two_rows": lambda: projections(2, 100),
    "clamped_and_packed": clamped_and_packed,
    "capped_logits": capped_logits,
    "modulations": modulations,
    "experts": experts,
    "experts_of_two_tokens": lambda: experts(2, chosen=(3, 1)),
    "int8": int8,
    "fp8": fp8,
    "weight_is_a_view": weight_is_a_view,
    "residual_in_place": residual_in_place,
}


def named(name):
    return PRODUCTS[name]()


# Each maps `x` [rows, 1, width] to that shape, and `r` is an earlier value. `{w}` is a square weight, `{v}` a vector.
FRONTS = [
    "x",
    "rms(x, {v})",
    "F.layer_norm(x + r, x.shape[-1:]) * (1 + {v})",
    "F.silu(x)",
    "x.flip(-1)",
    "x * r.sigmoid()",
]
FRONTS += ["torch.cat([x[..., :7], r[..., 7:]], -1)", "x.transpose(0, 2).contiguous().transpose(0, 2)"]
CORES = ["F.linear(y, {w})", "F.linear(y, {w}, {v})", "y @ {w}", "({w} @ y[:, 0].T).T[:, None]"]
CORES += ["F.linear(y, {w}) * F.linear(y, {w}).tanh()", "F.linear(y, {w} * {v}[:, None])"]
CORES += ["F.linear(y, {w}) + F.linear(F.linear(y, {w}), {w})", "F.linear(y.float(), {w}.float()).to(y.dtype)"]
BEHINDS = ["x", "r + x", "F.gelu(x)", "x.relu().square()", "x * y", "x - x.mean(-1, True)", "x.roll(1, -1) + x"]
BEHINDS += [
    "(x.unflatten(-1, (2, -1)) * {v}.view(2, -1)).flatten(-2)",
    "x + x.unflatten(-1, (2, -1)).sum(-2).repeat(1, 1, 2)",
]
BETWEEN = ["pass", "pass", "results.append(x)", "results.append(y)", "results.append(x[..., 1:])", "x[..., ::2] *= 0.5"]
BETWEEN += ["first.copy_(x)", "r = x"]


def generate(seed):
    """A function of a few random layers, its arguments, and its source."""
    choose, shapes = random.Random(seed).choice, []
    rows, width, dtype = choose([1, 1, 1, 2, 3, 5]), choose([32, 46, 64]), choose([BF16, torch.float32])

    def argument(found):
        shapes.append((width,) * (1 + (found[1] == "w")))
        return f"given[{len(shapes) - 1}]"

    lines = ["results, x, r = [], first * 1.5, first.cos()"]
    for _ in range(choose([1, 2, 3])):
        lines += [
            f"y = {choose(FRONTS)}",
            f"x = {choose(CORES)}",
            choose(BETWEEN),
            f"x = {choose(BEHINDS)}",
            choose(BETWEEN),
        ]
    source = re.sub(r"{(\w)}", argument, "\n    ".join(["def fn(first, *given):", *lines, "return x, *results"]))
    namespace = {"torch": torch, "F": F, "rms": rms, "__name__": __name__}
    exec(source, namespace)
    torch.manual_seed(seed)
    given = [matrix(*shape, dtype=dtype) if len(shape) > 1 else randn(*shape, dtype=dtype) for shape in shapes]
    return namespace["fn"], (randn(rows, 1, width, dtype=dtype), *given), source
