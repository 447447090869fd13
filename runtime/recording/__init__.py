"""Records what the nodes did, and replays it."""
