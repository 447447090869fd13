"""The guard, which stands between an agent and anything real: limits, a ramp, and watches for jams and silence."""
