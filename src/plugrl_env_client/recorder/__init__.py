"""Saves what chosen episodes looked like: observations, videos and trajectories."""
