"""Whether a DiT's pointwise work is better done in a matrix product's epilogue than in a kernel of its own.

    python -m benchmarks.epilogues

Each step is timed whole, with its product, in a CUDA graph. The Triton product needs a Hopper card.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.models import randn
from fuse_pass import fused_backend
from fuse_pass.tools import timing

SIZES = {"flux": (4608, 3072, 12288), "wan": (14040, 1536, 8960)}  # tokens, width, and the width of the MLP
TILES = [(256, 8, 3), (128, 8, 4)]  # columns, warps and stages; the best counts
HEAD = 128
Ways = dict[str, list[Callable[[], Any]]]


@triton.jit
def _finish(total, y, top, left, bias, a, b, c, M, N, EPILOGUE: tl.constexpr):
    """A tile of 128 x 128, which is one head wide."""
    rows, channels = tl.minimum(top + tl.arange(0, 128), M - 1)[:, None], tl.arange(0, 128)[None, :]
    total += tl.load(bias + left + channels).to(tl.float32)
    if EPILOGUE == "gelu":
        total *= tl.sigmoid(1.5957691216 * total * (1 + 0.044715 * total * total))
    if EPILOGUE == "gate":
        total = tl.load(a + rows * N + left + channels) + tl.load(b + left + channels) * total
    if EPILOGUE == "rotation":
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / 128 + 1e-6) * tl.load(a + channels)
        even, odd = tl.split(total.reshape(128, 64, 2))
        turned, at = tl.join(-odd, even).reshape(128, 128), rows * 128 + channels
        total = total * tl.load(b + at) + turned * tl.load(c + at)
    y.store([top, left], total.to(y.dtype))


@triton.jit
def _product(x, w, y, bias, a, b, c, M, N, K, EPILOGUE: tl.constexpr, COLUMNS: tl.constexpr):
    across = N // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, 4 * 128) * 4 * across, tl.num_programs(0), flatten=True):
        top, left = (tile // (4 * across) * 4 + tile % 4) * 128, tile // 4 % across * COLUMNS
        total = tl.zeros((128, COLUMNS), tl.float32)
        for k in range(0, K, 64):
            total = tl.dot(x.load([top, k]), w.load([left, k]).T, total)
        if COLUMNS == 256:
            low, high = tl.split(total.reshape(128, 2, 128).permute(0, 2, 1))
            _finish(low, y, top, left, bias, a, b, c, M, N, EPILOGUE)
            _finish(high, y, top, left + 128, bias, a, b, c, M, N, EPILOGUE)
        else:
            _finish(total, y, top, left, bias, a, b, c, M, N, EPILOGUE)


def product(tile: tuple[int, ...], epilogue: str, x: Tensor, weight: Tensor, bias: Tensor, *operands: Tensor) -> Tensor:
    (columns, warps, stages), y = tile, x.new_empty(len(x), len(weight))
    blocks = map(TensorDescriptor.from_tensor, (x, weight, y), ([128, 64], [columns, 64], [128, 128]))
    programs = torch.cuda.get_device_properties().multi_processor_count if x.is_cuda else 1
    sizes, operands = (*y.shape, x.shape[1]), (*operands, bias, bias, bias)[:3]
    _product[(programs,)](*blocks, bias, *operands, *sizes, epilogue, columns, num_warps=warps, num_stages=stages)
    return y


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(fn, backend=fused_backend, dynamic=False)


def usual(fn: Callable[..., Any], *args: Any) -> Ways:
    ways = {"eager": fn, "Inductor": torch.compile(fn, dynamic=False), "fuse_pass": compiled(fn)}
    return {name: [partial(way, *args)] for name, way in ways.items()}


def layer(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    return randn(outputs, inputs) / inputs**0.5, randn(outputs) / 10


def bias_step(tokens: int, width: int, wide: int) -> Ways:
    args = randn(tokens, width), *layer(width, wide)
    return {"eager": [partial(F.linear, *args)], "Triton": [partial(product, tile, "", *args) for tile in TILES]}


def gelu_step(tokens: int, width: int, wide: int) -> Ways:
    x, (weight, bias) = randn(tokens, width), layer(width, wide)
    return usual(lambda *args: F.gelu(F.linear(*args), approximate="tanh"), x, weight, bias) | {
        "cuBLASLt": [partial(torch._addmm_activation, bias, x, weight.T, use_gelu=True)],
        "Triton": [partial(product, tile, "gelu", x, weight, bias) for tile in TILES],
    }


def gate_step(tokens: int, width: int, wide: int) -> Ways:
    """The MLP's second product, the gate-add, and the next norm."""

    def norm(r: Tensor) -> tuple[Tensor, Tensor]:
        return r, F.layer_norm(r, (width,), eps=1e-6) * (1 + scale) + shift

    (gate, scale, shift), alone = randn(3, width), compiled(norm)
    args = randn(tokens, wide), *layer(wide, width), randn(tokens, width), gate
    return usual(lambda x, weight, bias, r, gate: norm(r + gate * F.linear(x, weight, bias)), *args) | {
        "Triton": [lambda tile=tile: alone(product(tile, "gate", *args)) for tile in TILES]
    }


def qkv_step(tokens: int, width: int, _: int) -> Ways:
    def rotated(x: Tensor) -> Tensor:
        x = F.rms_norm(x.unflatten(1, (-1, HEAD)), (HEAD,), gain, 1e-6)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return (x.float() * cos + torch.stack([-odd, even], -1).flatten(2).float() * sin).to(x.dtype).flatten(1)

    def finished(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return rotated(q), rotated(k), v

    def in_triton(tile: tuple[int, ...]) -> tuple[Tensor, ...]:
        return *(product(tile, "rotation", x, *each, gain, cos, sin) for each in layers[:2]), F.linear(x, *layers[2])

    x, gain, layers = randn(tokens, width), randn(HEAD), [layer(width, width) for _ in range(3)]
    angles = (6.28 * torch.rand(tokens, 1, HEAD // 2)).repeat_interleave(2, -1)
    cos, sin, packed = angles.cos(), angles.sin(), [torch.cat(parts) for parts in zip(*layers, strict=True)]
    return usual(lambda: finished(*(F.linear(x, *each) for each in layers))) | {
        "weights packed beforehand": [compiled(lambda: finished(*F.linear(x, *packed).chunk(3, 1)))],
        "Triton": [partial(in_triton, TILES[1])],  # the wider tile lacks the shared memory
    }


STEPS = {"bias": bias_step, "GELU": gelu_step, "gate-add": gate_step, "q, k and v": qkv_step}


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds (distance from eager)")
    flush = timing.cache_flusher()
    for model, sizes in SIZES.items():
        for step, build in STEPS.items():
            with torch.device("cuda"):
                ways = build(*sizes)
            calls = {(name, place): call for name, each in ways.items() for place, call in enumerate(each)}
            micros = timing.medians({key: timing.timed(call, True, flush) for key, call in calls.items()})
            want, cells = timing.outputs(ways["eager"][0]()), []
            for name in ways:
                best = min((key for key in calls if key[0] == name), key=micros.get)
                error = timing.distance(timing.outputs(calls[best]()), want)["error"]
                cells.append(f"{name} {micros[best]:.1f} ({error:.1e})")
            print(f"{model}, {step}: {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
