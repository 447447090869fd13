"""Worlds: the Device protocol, the node that runs one, the guard, simulators and serial robots."""
