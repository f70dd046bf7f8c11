"""What is told of a run without changing it: differences, totals and new commits."""
