"""The commands. A function's signature and docstring are its options and its `--help`."""
