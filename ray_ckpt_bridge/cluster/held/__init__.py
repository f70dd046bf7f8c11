"""Saves that the nodes' agents hold: snapshots, and checkpoints that are not yet committed."""
