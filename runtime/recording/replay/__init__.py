"""The parts of the replayer."""
