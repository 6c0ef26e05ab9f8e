"""Put results of measure.py into docs/results.json, and renew the manual's tables and chart from that file.

    python -m benchmarks.publish [RESULTS.json ...]

A workload replaces its earlier results whole, so measure it with --rivals.
"""

import argparse
from pathlib import Path

from benchmarks import chart, results, rivals, tables


def lacking(name: str, rows: results.Rows) -> list[str]:
    wanted = ["eager", results.STOCK, results.OURS, *rivals.backends_for(name)]
    return [f"{name} under {backend}" for backend in wanted if "us" not in rows.get(backend, {})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    merged = results.load()
    for file in parser.parse_args().files:
        for name, rows in results.load(file).items():
            if name in tables.SHOWN:
                merged[name] = rows
            else:
                print(f"{name} is left out, since no table shows it")
    if missing := [each for name, rows in merged.items() for each in lacking(name, rows)]:
        parser.error(f"there is no time for {', '.join(missing)}")
    results.FILE.write_text(results.text(merged))
    tables.PAGE.write_text(tables.rewritten(tables.PAGE.read_text(), results.load()))
    chart.main()


if __name__ == "__main__":
    main()
