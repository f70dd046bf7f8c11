"""Any training loop of the user's own."""
