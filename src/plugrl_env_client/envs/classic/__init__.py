"""The classic control family."""
