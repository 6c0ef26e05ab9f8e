"""The `fuse-pass` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fuse_pass.options import CAN_DISABLE, PREFIX, Options
from fuse_pass.report.entries import Report

from . import demo, info, launcher

FLAGS = {
    "force": "rewrite every site, on any device, whether or not it pays",
    "exact": "give eager's results bit for bit",
    "verify": "check each rewritten site against eager, at every call",
}
PURPOSES = {
    "run": "run an unchanged script with its torch.compile calls on this backend, then print the report",
    "compare": "run an unchanged script, then time each function that it compiled against stock Inductor",
}
# Each has the module that works in the script's processes, and its JSON for one that compiles nothing.
TOOLS = {"run": (launcher.__name__, Report().to_json()), "compare": ("fuse_pass.tools.script_comparison", "[]")}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fuse-pass", description="A fusion backend for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, the card, and which kernels run on it")
    commands.add_parser("demo", help="compile a VAE and a decoding step, check them and, on a GPU, time them")
    usage = "%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARG ...]"
    for name, purpose in PURPOSES.items():
        _add_arguments(commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False))
    given = parser.parse_args(argv)
    if given.command in TOOLS:
        _launch(commands.choices[given.command], given)
    if given.command == "info":
        print(info.text())
        return 0
    if not any(map(importlib.util.find_spec, demo.PARTS)):
        parser.error(f"the demo needs its models: pip install {' '.join(demo.PARTS)}")
    return 0 if demo.run() else 1


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, meaning in FLAGS.items():
        parser.add_argument(f"--{flag}", action="store_true", help=meaning)
    names = f"leave these alone, comma-separated: {', '.join(CAN_DISABLE)}"
    parser.add_argument("--disable", action="append", default=[], metavar="NAMES", help=names)
    files = "also write the outcome to FILE; each further process adds its host and id to that name"
    parser.add_argument("--json", type=Path, metavar="FILE", help=files)
    parser.add_argument("-m", action="store_true", dest="module", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _launch(parser: argparse.ArgumentParser, given: argparse.Namespace) -> NoReturn:
    if not (script := given.script[1:] if given.script[:1] == ["--"] else given.script):
        parser.error("name a script, a command, or a module after -m")
    if given.json and given.json.suffix == ".py":
        parser.error(f"--json takes the file to write, and would overwrite {given.json}")
    tool, empty = TOOLS[given.command]
    chosen = {flag: getattr(given, flag) for flag in FLAGS} | {"disable": ",".join(given.disable)}
    try:
        Options().updated(**chosen)
        command = launcher.command_line(script, given.module)
        if given.json:  # A wrong path fails now, and an earlier run's outcome does not pass for this one's.
            given.json.write_text(empty)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    launcher.run(command, tool, {PREFIX + name: value for name, value in chosen.items() if value}, given.json)
