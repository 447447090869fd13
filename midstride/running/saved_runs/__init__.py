"""Takes up an earlier run: its weights, its code and its limits."""
