"""Draw the README's chart from docs/results.json.

python -m benchmarks.chart
"""

from benchmarks import results
from benchmarks.models import MODELS

CHART = results.DOCS / "speedup.svg"
GAIN, TIE, INK = "#2f6fb3", "#a9b1ba", "#1b1f24"


def models(found: results.Results) -> results.Results:
    """From the least gain on the clock to the most."""
    names = sorted(MODELS.keys() & found.keys(), key=lambda name: results.speedup(found[name], "us"))
    return {name: found[name] for name in names}


def label(rows: results.Rows) -> str:
    ours = rows[results.OURS]
    low, high = ours["interval"]
    remarks = {"slower": high < 1, "a tie": low <= 1 <= high, "bound by the host": ours["us"] > 1.5 * ours["gpu_us"]}
    figure = f"{results.speedup(rows, 'us'):.2f}\N{MULTIPLICATION SIGN}"
    return ", ".join([figure, *(remark for remark, holds in remarks.items() if holds)])


def draw(everything: results.Results) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9})
    found, (setting,) = models(everything), results.settings(everything)
    ratios = [results.speedup(rows, "us") for rows in found.values()]
    lows, highs = zip(*(rows[results.OURS]["interval"] for rows in found.values()), strict=True)
    figure, axes = pyplot.subplots(figsize=(7.5, 0.22 * len(found) + 0.9), layout="constrained")
    colours = [GAIN if low > 1 else TIE for low in lows]
    axes.barh(list(found), [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    axes.hlines(list(found), lows, highs, color=INK, label="95% confidence interval")
    for place, rows in enumerate(found.values()):
        axes.text(max(1, highs[place]) + 0.03, place, label(rows), va="center")
    axes.set(xlim=(min(1, *lows) - 0.02, 1.1 * max(highs)), ylim=(-0.7, len(found) - 0.3))
    axes.set_title(f"Speed-up over stock Inductor, on the clock ({setting})", loc="left")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(results.load())
