"""The Boids family."""
