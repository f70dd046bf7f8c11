"""Find what training changes among the reachable objects, store only that, and restore it in place."""
