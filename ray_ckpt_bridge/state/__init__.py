"""Training state as torch holds it, whatever drives the loop."""
