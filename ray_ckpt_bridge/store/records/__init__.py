"""The small objects that say how a run stands: its claims, its commits, its heartbeat and Ray's list."""
