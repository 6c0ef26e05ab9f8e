"""The results that the manual shows, kept in the format that measure.py writes."""

import json
from pathlib import Path

from fuse_pass.tools.timing import Row

DOCS = Path(__file__).parents[1] / "docs"
FILE = DOCS / "results.json"
STOCK, OURS = "inductor", "fuse_pass:fused_backend"
Rows = dict[str, Row]  # by backend
Results = dict[str, Rows]  # by workload


def load(file: Path = FILE) -> Results:
    return json.loads(file.read_text())


def speedup(rows: Rows, key: str) -> float:
    return rows[STOCK][key] / rows[OURS][key]


def settings(results: Results) -> set[str]:
    """Return each card with its release of torch."""
    return {f"{rows['eager']['card']}, torch {rows['eager']['torch'].partition('+')[0]}" for rows in results.values()}


def shortened(row: Row) -> Row:
    """Without the list of kernels, and the first call's time, which depends on what else was compiling."""
    kept = {key: value for key, value in row.items() if key not in ("kernels", "first_call_s")}
    return {key: float(f"{value:.8g}") if isinstance(value, float) else value for key, value in kept.items()}


def text(results: Results) -> str:
    """JSON with a line for each backend."""

    def block(name: str) -> str:
        lines = (f' "{backend}": {json.dumps(shortened(row))}' for backend, row in results[name].items())
        return f'"{name}": {{\n' + ",\n".join(lines) + "\n}"

    return "{\n" + ",\n".join(map(block, sorted(results))) + "\n}\n"
