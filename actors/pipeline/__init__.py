"""A network whose layers run on different workers."""
