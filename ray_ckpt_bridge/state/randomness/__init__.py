"""Random generators, wherever they hang."""
