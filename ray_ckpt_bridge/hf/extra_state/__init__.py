"""The state that the Trainer's own checkpoint leaves out."""
