"""`ray-ckpt`: see, check and fetch checkpoints from a terminal. docs/cli.md is its manual."""

from .app import main

__all__ = ["main"]
