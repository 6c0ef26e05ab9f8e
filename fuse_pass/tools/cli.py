"""The `fuse-pass` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from typing import NoReturn

from fuse_pass.options import CAN_DISABLE, PREFIX, Options

from . import demo, launcher

FLAGS = {
    "force": "rewrite every site, on any device, whether or not it pays",
    "exact": "give eager's results bit for bit",
    "verify": "check each rewritten site against eager, at every call",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fuse-pass", description="A fusion backend for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a diffusers model, check it against eager and, on a GPU, time it")
    purpose = "run an unchanged script with its torch.compile calls on this backend, then print the report"
    usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARG ...]"
    run = commands.add_parser("run", help=purpose, description=purpose, usage=usage, allow_abbrev=False)
    for flag, meaning in FLAGS.items():
        run.add_argument(f"--{flag}", action="store_true", help=meaning)
    names = f"leave these alone, comma-separated: {', '.join(CAN_DISABLE)}"
    run.add_argument("--disable", action="append", default=[], metavar="NAMES", help=names)
    run.add_argument("-m", action="store_true", dest="module", help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(argv)
    if given.command == "run":
        _run(run, given)
    if importlib.util.find_spec("diffusers") is None:
        parser.error("the demo needs diffusers: pip install diffusers")
    return 0 if demo.run() else 1


def _run(parser: argparse.ArgumentParser, given: argparse.Namespace) -> NoReturn:
    if given.script in ([], ["--"]):
        parser.error("name a script, or a module after -m")
    chosen = {flag: getattr(given, flag) for flag in FLAGS} | {"disable": ",".join(given.disable)}
    try:
        Options().updated(**chosen)
    except ValueError as error:
        parser.error(str(error))
    launcher.run(
        ["-m"] * given.module + given.script, {PREFIX + name: value for name, value in chosen.items() if value}
    )
