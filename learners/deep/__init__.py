"""Learners that train neural networks from a replay buffer."""
