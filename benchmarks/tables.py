"""The tables of docs/benchmarks.md that follow from the results. Each is found there by its header."""

import re

from benchmarks.models import MODELS
from benchmarks.results import DOCS, OURS, STOCK, Results, Rows, speedup
from benchmarks.targets import CLOCK, OVER_FLOOR, SPEEDUP

PAGE = DOCS / "benchmarks.md"


def millis(micros: float) -> str:
    return f"{micros / 1e3:.{1 if micros >= 1e4 else 2 if micros >= 1e3 else 3}f}"


def with_target(figure: float, target: float | None) -> str:
    return f"{figure:.2f}" + (f" ({target:g})" if target and target > 1 else "")


def model(name: str, rows: Rows) -> list[str]:
    ours = rows[OURS]
    return [
        *(millis(rows[backend]["us"]) for backend in (STOCK, OURS)),
        with_target(speedup(rows, "us"), CLOCK.get(name)),
        "{:.2f}\N{EN DASH}{:.2f}".format(*ours["interval"]),
        with_target(speedup(rows, "gpu_us"), SPEEDUP.get(name, (None, None))[1]),
        f"{1 / speedup(rows, 'peak_bytes'):.2f}",
        f"{ours['fp32_error'] / rows['eager']['fp32_error']:.2f}",
    ]


def subgraph(name: str, rows: Rows) -> list[str]:
    times = (rows.get(backend, {}).get("us") for backend in (STOCK, "inductor@tuned", "liger", OURS))
    over = rows[OURS]["us"] / rows["floor"]["us"]
    return [*(f"{micros:.1f}" if micros else "" for micros in times), with_target(over, OVER_FLOOR[name])]


TABLES = {
    "Inductor | fuse_pass | Speed-up | Interval | In GPU time | Memory | Error": (MODELS, model),
    "Inductor | Tuned | Liger | fuse_pass | Floors": (OVER_FLOOR, subgraph),
}
SHOWN = {name for names, _ in TABLES.values() for name in names}


def rewritten(page: str, results: Results) -> str:
    for columns, (names, cells) in TABLES.items():
        header = f"| Workload | {columns} |\n"
        old = re.search(re.escape(header) + r"(\|.*\n)+", page)
        if not old:
            raise ValueError(f"{PAGE.name} has no table with the header {header}")
        lines = [f"| `{name}` | {' | '.join(cells(name, results[name]))} |\n" for name in names if name in results]
        page = page.replace(old[0], header + "|---" * (header.count("|") - 1) + "|\n" + "".join(lines))
    return page
