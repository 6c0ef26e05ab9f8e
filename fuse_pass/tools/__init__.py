"""The tools that users call around a compilation: `explain`, `compare` and the `fuse-pass` command."""
