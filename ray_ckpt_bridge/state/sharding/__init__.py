"""Checkpoints whose tensors lie in shards: reading a part, and merging the whole."""
