"""What touches Ray itself: its workers, its controller and its metrics."""
