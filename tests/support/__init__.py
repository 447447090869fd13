"""Devices, agents and helpers that several test modules use."""
