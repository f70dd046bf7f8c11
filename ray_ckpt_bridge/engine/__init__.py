"""The save and the resume that all frameworks share, and `restore` and `export`."""
