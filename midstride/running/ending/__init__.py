"""How a run ends, and what then happens to its device."""
