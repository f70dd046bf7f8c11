"""Find what changes in training among objects that nobody named, store only that, and put it back in place."""
