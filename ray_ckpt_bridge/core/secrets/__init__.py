"""Keep credentials out of messages and stored files."""
