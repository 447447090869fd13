"""Runs workers on the wall clock, on a virtual clock, or in the caller's thread."""
