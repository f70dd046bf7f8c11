"""Bytes to and from a backend: retried, in parallel, and hashed on the way."""
