"""Runs workers and sweeps on Ray, on one host or on a cluster."""
