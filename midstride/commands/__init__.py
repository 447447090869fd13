"""The commands other than `run`, `resume` and `arm`."""
