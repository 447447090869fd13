"""Bus servos: one interface for all of them, and a file for each maker's family."""
