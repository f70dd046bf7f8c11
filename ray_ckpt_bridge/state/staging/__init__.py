"""A save that pauses only for a copy to memory, and is written later."""
