"""Copies of checkpoints, within a run and elsewhere."""
