"""Opens an earlier run: its weights, its code and its limits."""
