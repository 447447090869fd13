"""Tree search within a deadline."""
