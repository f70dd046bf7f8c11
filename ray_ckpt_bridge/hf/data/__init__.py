"""The Trainer's data: its order, the position in it, and its split among the workers."""
