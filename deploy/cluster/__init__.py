"""Runs that span several hosts."""
