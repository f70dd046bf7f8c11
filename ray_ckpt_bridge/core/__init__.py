"""Pure decisions: no I/O, no third-party imports."""
