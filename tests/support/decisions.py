"""What the default policy decides on the benchmark's workloads, at their full sizes, on a pretended card."""

from collections import Counter
from unittest import mock

import torch

from benchmarks.models import MODELS
from benchmarks.row_shapes import ROW_SHAPES
from benchmarks.shapes import SHAPES
from benchmarks.subgraphs import SUBGRAPHS
from benchmarks.sweep import CASES
from fuse_pass.options import Options

from . import offline
from .graphs import rewriting

GROUPS = {
    "models": {name: build for name, build in MODELS.items() if name != "wan_vae_decode"},  # Its graphs break.
    "subgraphs": SUBGRAPHS,
    "shapes": SHAPES | ROW_SHAPES,
    "sweep": CASES,
}
# These need real tensors, so they are small and forced.
ON_THE_CPU = {"gpt_oss", *(name for name in MODELS if "generate" in name)}


def on_fake_gpu(work):
    cells = getattr(work.fn, "__closure__", None) or ()
    work, held = offline.on_fake_gpu((work, [cell.cell_contents for cell in cells]))
    for cell, contents in zip(cells, held, strict=True):
        cell.cell_contents = contents
    return work


def traced(group, name):
    if name in ON_THE_CPU:
        work = GROUPS[group][name](False)
    else:
        with torch.device("meta"):
            work = on_fake_gpu(GROUPS[group][name](True))
    backend, result = rewriting(Options(force=name in ON_THE_CPU), run=False)
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        cast = torch.autocast("cuda", work.autocast or torch.float16, enabled=bool(work.autocast))
    torch.compiler.reset()
    with torch.no_grad(), cast:
        torch.compile(work.fn, backend=backend, fullgraph=True, dynamic=work.dynamic)(*work.args, **work.kwargs)
    return result


def lines_of(report):
    """Each kind of site once, with its count."""
    kinds = Counter(
        f"{site.family} ({site.absorbed}): {'fused' if site.outcome == 'fused' else site.reason}"
        for site in report.sites
    )
    return [f"{count} {kind}" for kind, count in sorted(kinds.items())]


def decisions(group, name):
    return lines_of(traced(group, name).report)
