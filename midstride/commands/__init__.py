"""The commands other than `run` and `resume`."""
