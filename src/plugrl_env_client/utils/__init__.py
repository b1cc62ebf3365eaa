"""The env registry, the time limit that it applies, and the bounds of spaces."""
