"""Carries messages between processes and hosts."""
