"""Draw the README's chart from docs/results.json.

python -m benchmarks.chart
"""

from benchmarks import results
from benchmarks.models import MODELS
from benchmarks.targets import NOISE

CHART = results.DOCS / "speedup.svg"
GAIN, TIE, CLOCK = "#2f6fb3", "#a9b1ba", "#1b1f24"


def speedups() -> dict[str, tuple[float, float]]:
    """In GPU time and on the clock, from the least to the most."""
    models = {name: rows for name, rows in results.load().items() if name in MODELS}
    found = {name: (results.speedup(rows, "gpu_us"), results.speedup(rows, "us")) for name, rows in models.items()}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def label(gpu: float, clock: float) -> str:
    return f"{gpu:.2f}\N{MULTIPLICATION SIGN}" + (
        ", a tie" if gpu <= 1 + NOISE else ", a tie on the clock" if clock <= 1 + NOISE else ""
    )


def main() -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    found = speedups()
    gpu, clock = zip(*found.values(), strict=True)
    figure, axes = pyplot.subplots(figsize=(7.5, 0.22 * len(found) + 0.9), layout="constrained")
    colours = [GAIN if ratio > 1 + NOISE else TIE for ratio in gpu]
    axes.barh(list(found), [ratio - 1 for ratio in gpu], 0.7, left=1, color=colours)
    axes.barh(0, 0, left=1, color=GAIN, label="GPU time")
    axes.plot(clock, list(found), "o", markersize=3.5, color=CLOCK, label="on the clock")
    for place, pair in enumerate(found.values()):
        axes.text(max(pair) + 0.015, place, label(*pair), va="center")
    axes.set(xlim=(min(1, *gpu, *clock) - 0.01, max(gpu) + 0.12), ylim=(-0.7, len(found) - 0.3))
    axes.set_title("Whole-model speed-up over stock Inductor (H200, torch 2.11)", loc="left")
    axes.axvline(1, color=CLOCK, linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
