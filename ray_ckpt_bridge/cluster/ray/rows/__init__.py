"""The rows that a pass over a Ray Data shard has given: their digests, their record, and leaving them out."""
