"""Draw the README's chart from docs/results.json.

python -m benchmarks.chart
"""

from benchmarks import results
from benchmarks.models import MODELS
from benchmarks.targets import NOISE

CHART = results.DOCS / "speedup.svg"
GAIN, TIE, CLOCK = "#2f6fb3", "#a9b1ba", "#1b1f24"


def models(found: results.Results) -> results.Results:
    """From the least gain in GPU time to the most."""
    names = sorted(MODELS.keys() & found.keys(), key=lambda name: results.speedup(found[name], "gpu_us"))
    return {name: found[name] for name in names}


def label(rows: results.Rows) -> str:
    gpu, clock, ours = results.speedup(rows, "gpu_us"), results.speedup(rows, "us"), rows[results.OURS]
    remarks = {
        ": slower": min(gpu, clock) < 1 - NOISE,
        ": bound by the host": ours["us"] > 1.5 * ours["gpu_us"],
        ": a tie": gpu <= 1 + NOISE,
        ": a tie on the clock": clock <= 1 + NOISE,
    }
    figures = f"{gpu:.2f}\N{MULTIPLICATION SIGN}, clock {clock:.2f}\N{MULTIPLICATION SIGN}"
    return figures + next((remark for remark, holds in remarks.items() if holds), "")


def draw(everything: results.Results) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    found, (release,) = models(everything), results.releases(everything)
    cards = " or ".join(sorted(set(map(results.card, found.values()))))
    gpu, clock = ([results.speedup(rows, key) for rows in found.values()] for key in ("gpu_us", "us"))
    figure, axes = pyplot.subplots(figsize=(7.5, 0.22 * len(found) + 0.9), layout="constrained")
    colours = [GAIN if ratio > 1 + NOISE else TIE for ratio in gpu]
    axes.barh(list(found), [ratio - 1 for ratio in gpu], 0.7, left=1, color=colours)
    axes.barh(0, 0, left=1, color=GAIN, label="GPU time")
    axes.plot(clock, list(found), "o", markersize=3.5, color=CLOCK, label="on the clock")
    for place, rows in enumerate(found.values()):
        axes.text(max(1, gpu[place], clock[place]) + 0.015, place, label(rows), va="center")
    axes.set(xlim=(min(1, *gpu, *clock) - 0.01, 1.2 * max(gpu)), ylim=(-0.7, len(found) - 0.3))
    axes.set_title(f"Whole-model speed-up over stock Inductor ({cards}, {release})", loc="left")
    axes.axvline(1, color=CLOCK, linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(results.load())
