"""The place of a loader, a stream or a shard in its data."""
