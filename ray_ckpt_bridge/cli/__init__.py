"""`ray-ckpt`: see, check and fetch checkpoints from a terminal. docs/cli.md is its manual."""

from .entry_point import main

__all__ = ["main"]
