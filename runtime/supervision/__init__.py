"""The parts of the supervisor."""
