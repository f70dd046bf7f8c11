"""The agent: a process on each node that moves its checkpoints, and the way that workers call it."""
