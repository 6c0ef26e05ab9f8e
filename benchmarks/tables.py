"""The tables of docs/benchmarks.md that follow from the results. Each is found there by its header."""

import re
from collections.abc import Callable
from itertools import accumulate, pairwise

from benchmarks.models import MODELS
from benchmarks.results import DOCS, OURS, STOCK, Results, Rows, card, speedup
from benchmarks.rivals import CHANNELS_LAST, LAYOUT_ALONE, UNBROKEN, VAES
from benchmarks.targets import CLOCK, OVER_FLOOR, SPEEDUP

PAGE = DOCS / "benchmarks.md"
UNMEASURED = "Models with no figures: "
MODEL_ROWS = [*SPEEDUP, *(name for name in MODELS if name not in SPEEDUP)]  # those with a target come first


def millis(micros: float) -> str:
    return f"{micros / 1e3:.{1 if micros >= 1e4 else 2 if micros >= 1e3 else 3}f}"


def micros(rows: Rows, backend: str) -> str:
    return f"{rows[backend]['us']:.1f}" if backend in rows else ""


def share(part: float) -> str:
    return "100%" if part == 1 else f"{min(part, 0.99999):.3%}" if part > 0.999 else f"{part:.1%}"


def arrow(rows: Rows, key: str, show: Callable[[float], str]) -> str:
    return f"{show(rows[STOCK][key])} → {show(rows[OURS][key])}"


def times(name: str, rows: Rows) -> list[str]:
    glue, gpu = SPEEDUP.get(name, (None, None))
    cells = [millis(rows["eager"]["gpu_us"])]
    for key, target in (("gpu_us", gpu), ("glue_us", glue), ("us", CLOCK.get(name, 1))):
        ratio = f"{speedup(rows, key):.{3 if speedup(rows, key) < 1.1 else 2}f}\N{MULTIPLICATION SIGN}"
        cells += [arrow(rows, key, millis), f"{ratio} ({target:g})" if target else ratio]
    return cells


def costs(_: str, rows: Rows) -> list[str]:
    memory = 1 / speedup(rows, "peak_bytes")
    return [arrow(rows, "launches", str), f"{memory:.2f}", arrow(rows, "error", "{:.4f}".format)]


def shares(_: str, rows: Rows) -> list[str]:
    gpu = {backend: row["gpu_us"] for backend, row in rows.items()}
    steps = (STOCK, UNBROKEN, LAYOUT_ALONE, OURS)
    reached = accumulate(map(gpu.get, steps), lambda before, after: after or before)
    gains = [(before - after) / (gpu[STOCK] - gpu[OURS]) for before, after in pairwise(reached)]
    cells = [millis(gpu[backend]) if backend in gpu else "" for backend in (CHANNELS_LAST, *steps)]
    return [*cells, *(f"{gain:.0%}" for gain in gains)]


def subgraph(name: str, rows: Rows) -> list[str]:
    cells = [micros(rows, backend) for backend in ("eager", STOCK, "inductor@tuned", "liger", OURS, "floor")]
    over = rows[OURS]["us"] / rows["floor"]["us"]
    return [*cells, f"{over:.2f} ({OVER_FLOOR[name]})", arrow(rows, "identical", share)]


TABLES = {
    "Eager, GPU | GPU time | Speed-up | Glue | Speed-up | Clock | Speed-up": (MODEL_ROWS, times),
    "Launches | Peak memory over Inductor's | Error": (MODEL_ROWS, costs),
    "Converted | Inductor | Unbroken | Our layout | fuse_pass | From graphs | From layout | From kernels": (
        VAES,
        shares,
    ),
    "Eager | Inductor | Tuned | Liger | fuse_pass | Floor | Over the floor | Equal to eager": (OVER_FLOOR, subgraph),
}
SHOWN = {name for names, _ in TABLES.values() for name in names}


def rewritten(page: str, results: Results) -> str:
    for columns, (names, cells) in TABLES.items():
        header = f"| Workload | Card | {columns} |\n"
        old = re.search(re.escape(header) + r"(\|.*\n)+", page)
        if not old:
            raise ValueError(f"{PAGE.name} has no table with the header {header}")
        rows = [[f"`{name}`", card(results[name]), *cells(name, results[name])] for name in names if name in results]
        lines = [f"| {' | '.join(row)} |\n" for row in rows]
        page = page.replace(old[0], header + "|---" * (header.count("|") - 1) + "|\n" + "".join(lines))
    missing = ", ".join(f"`{name}`" for name in MODEL_ROWS if name not in results) or "none"
    return re.sub(rf"(?<={UNMEASURED})[^.]*", missing, page)
