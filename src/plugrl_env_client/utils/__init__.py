"""The env registry, and the time limit that it applies."""
