"""Training state as torch holds it, whichever framework runs the loop."""
