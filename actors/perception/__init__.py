"""From observations to states."""
