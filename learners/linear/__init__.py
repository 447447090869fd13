"""Learners over tables and tile coding."""
