"""A run in storage."""
