"""Read-only reports on a run: differences, sizes and new commits."""
