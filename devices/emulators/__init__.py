"""Emulated robots, which speak the real wire protocols, for trying an experiment and testing faults."""
