"""The order of the training data, and the place in it."""
