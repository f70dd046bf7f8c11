"""Which checkpoint is meant."""
