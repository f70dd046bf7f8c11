"""A run's metadata in the store: its claims, its commits, its heartbeat and Ray's list of checkpoints."""
