"""Put results of measure.py into docs/results.json, and renew the manual's tables and chart from that file.

    python -m benchmarks.publish [RESULTS.json ...]

A workload replaces its earlier results whole, so measure it with --rivals.
"""

import argparse
import json
from pathlib import Path

from benchmarks import chart, results, rivals, tables
from benchmarks.targets import OVER_FLOOR


def lacking(found: results.Results) -> list[str]:
    def wanted(name: str) -> list[str]:
        return ["eager", results.STOCK, results.OURS, *rivals.backends_for(name), *["floor"] * (name in OVER_FLOOR)]

    return [f"{name} under {each}" for name in found for each in wanted(name) if "us" not in found[name].get(each, {})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    given = {name: rows for file in parser.parse_args().files for name, rows in results.load(file).items()}
    for name in sorted(given.keys() - tables.SHOWN):
        print(f"{name} is left out, since no table shows it")
        del given[name]
    if missing := lacking(given):
        parser.error(f"there is no time for {', '.join(missing)}; rivals need --rivals")
    text = results.text(results.load() | given)
    merged = json.loads(text)
    if len(settings := results.settings(merged)) > 1:
        parser.error(f"this would mix {' with '.join(sorted(settings))}; measure every workload on one")
    page = tables.rewritten(tables.PAGE.read_text(), merged)
    chart.draw(merged)
    tables.PAGE.write_text(page)
    results.FILE.write_text(text)


if __name__ == "__main__":
    main()
