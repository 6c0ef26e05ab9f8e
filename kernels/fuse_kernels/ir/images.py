"""Row programs over (sample, channel, ...) tensors. The channels are the lanes, and the other axes the rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fuse_kernels.sizes import Size, same

from .nodes import CLAMPED, DIVISIONS, LANE, Index, LoopNest, Program, Result, Store, Value, Var, substitute

FRAMES = 2  # This is the axis of a video's frames.


def variables(shape: Sequence[Size]) -> list[Var]:
    """Return a variable for each axis."""
    return [Var(LANE if dim == 1 else f"i{dim - (dim > 1)}", size) for dim, size in enumerate(shape)]


def load(tensor: str, own: Sequence[Size], shape: Sequence[Size]) -> Value:
    """Return the element of a tensor whose `own` shape broadcasts to `shape`."""
    trailing = zip(own, variables(shape)[len(shape) - len(own) :], strict=True)
    return Value("load", tensor, *(Index() if same(size, 1) else Index.of(var) for size, var in trailing))


def load_enlarged(tensor: str, shape: Sequence[Size], factors: Sequence[int], skipped: int = 0) -> Value:
    """Return the element of a tensor that has `shape` once its positions are repeated, and `skipped` frames dropped."""
    index = list(map(Index.of, variables(shape)))
    index[FRAMES] += skipped
    for dim, factor in enumerate(factors, FRAMES):
        if factor > 1:
            index[dim] = Index.of(Value("quotient", index[dim], Index.of(factor))) if index[dim].terms else Index()
    return Value("load", tensor, *index)


def load_replicated(tensor: str, index: Sequence[Index | Var], shape: Sequence[Size], edges: Sequence[int]) -> Value:
    """Return an element of a tensor that has `shape` once its edges are repeated. `edges` is like `program`'s `pad`."""
    inner = list(map(Index.of, index))
    for dim, (before, after) in enumerate(zip(edges[::2], edges[1::2], strict=True), FRAMES):
        if before or after:
            inner[dim] = Index.of(Value(CLAMPED, inner[dim] - before, Index.of(shape[dim] - before - after)))
    return Value("load", tensor, *inner)


@dataclass(frozen=True)
class Output:
    value: Value
    dtype: torch.dtype
    order: Sequence[int]  # It lists the dimensions from the outermost in memory to the innermost.


@dataclass(frozen=True)
class History:
    """The last `frames` of the `length` frames of a tensor go in front of the result."""

    tensor: str
    length: Size
    frames: Size


def program(
    shape: Sequence[Size],
    result: Output,
    total: Output | None = None,
    tail: Output | None = None,
    tail_frames: int = 0,
    repeats: Sequence[int] = (),
    history: History | None = None,
    pad: Sequence[int] = (),
    chunks: Sequence[int] = (),
    per_frame: bool = False,
) -> Program:
    """Return the program that stores the interior of `pad(cat([history, repeated result], FRAMES))`.

    `total` and the last `tail_frames` of `tail`, or all of them, are further results. `repeats` has a factor, and
    `pad` a width before and a width after, for each axis behind the channels. Each of the `chunks` of frames gets
    a loop nest of its own. With `per_frame`, each frame is a sample of the loop nest.
    """
    axes = variables(shape)
    here = [Index.of(var) for var in axes]
    factors, widths = [1, 1, *(repeats or [1] * len(shape[2:]))], [0, 0, 0, 0, *(pad or [0, 0] * len(shape[2:]))]
    inner = [size * factor for size, factor in zip(shape, factors, strict=True)]
    corner, nests = widths[::2], []
    if history:
        cached = variables([*inner[:FRAMES], history.frames, *inner[FRAMES + 1 :]])
        read = list(map(Index.of, cached))
        read[FRAMES] += history.length - history.frames
        written = tuple(Index.of(var) + start for var, start in zip(cached, corner, strict=True))
        nests.append(nest_over(cached, [Store("y0", written, Value("load", history.tensor, *read))]))
        inner[FRAMES] += history.frames
        corner[FRAMES] += history.frames
    padded = tuple(size + before + after for size, before, after in zip(inner, widths[::2], widths[1::2], strict=True))
    results = {"y0": Result(result.dtype, padded, tuple(result.order))}
    window = [at * factor + start for at, factor, start in zip(here, factors, corner, strict=True)]
    stores = [
        Store("y0", tuple(at + shift for at, shift in zip(window, copy, strict=True)), result.value)
        for copy in itertools.product(*map(range, factors))
    ]
    for output, last in ((total, 0), (tail, tail_frames)):
        if output:
            sizes, index = list(shape), list(here)
            if last and not same(frames := torch.sym_min(shape[FRAMES], last), shape[FRAMES]):
                later = Value("within", here[FRAMES] - (shape[FRAMES] - frames), Index.of(frames))
                sizes[FRAMES], index[FRAMES] = frames, Index.of(later)
            stores.append(Store(f"y{len(results)}", tuple(index), output.value))
            results[f"y{len(results)}"] = Result(output.dtype, tuple(sizes), tuple(output.order))
    if per_frame:
        return Program(results, (*nests, _frames_as_samples(axes, stores)))
    runs = zip(itertools.accumulate(chunks, initial=0), chunks, strict=False)
    return Program(results, (*nests, *([_chunk(axes, stores, *run) for run in runs] or [nest_over(axes, stores)])))


def nest_over(axes: Sequence[Var], stores: Sequence[Store]) -> LoopNest:
    return LoopNest((axes[0], *axes[2:]), tuple(stores))


def _substituted(stores: Sequence[Store], known: Mapping[Var, Index]) -> list[Store]:
    return [Store(s.tensor, tuple(substitute(at, known) for at in s.index), substitute(s.value, known)) for s in stores]


def _chunk(axes: Sequence[Var], stores: Sequence[Store], first: int, count: int) -> LoopNest:
    frame = Var(axes[FRAMES].name, count)
    moved = _substituted(stores, {axes[FRAMES]: Index.of(frame) + first})
    return nest_over([*axes[:FRAMES], frame, *axes[FRAMES + 1 :]], moved)


def _frames_as_samples(axes: Sequence[Var], stores: Sequence[Store]) -> LoopNest:
    video, lane, frame, *others = axes
    both = Var(video.name, video.extent * frame.extent)
    known = dict.fromkeys((video, frame), Index.of(both))
    if not (same(video.extent, 1) or same(frame.extent, 1)):
        steps = (Value(op, Index.of(both), Index.of(frame.extent)) for op in DIVISIONS)
        known = dict(zip(known, map(Index.of, steps), strict=True))
    return nest_over([both, lane, *others], _substituted(stores, known))
