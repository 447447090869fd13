"""Experiment files: their tables, and the user's code that they name."""
