"""The `fuse-pass` command."""

import argparse
import importlib.util
from collections.abc import Sequence

from . import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fuse-pass", description="A fusion backend for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a diffusers model, check it against eager and, on a GPU, time it")
    parser.parse_args(argv)
    if importlib.util.find_spec("diffusers") is None:
        parser.error("the demo needs diffusers: pip install diffusers")
    return 0 if demo.run() else 1
