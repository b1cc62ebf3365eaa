"""Algorithms: what learns from batches of finished transitions."""
