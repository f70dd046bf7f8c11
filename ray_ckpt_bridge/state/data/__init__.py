"""The position of a loader, a stream or a Ray Data shard in its data."""
