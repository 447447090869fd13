"""Reads recordings of every format."""
