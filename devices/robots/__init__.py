"""Robots on a serial port: an Arduino board or a bus of servos, with the task that the user gives it."""
