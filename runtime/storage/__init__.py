"""A run's folder: checkpoints, episodes and metrics."""
