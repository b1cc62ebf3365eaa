"""Plays the episodes of a plan against a server, in one or more processes."""
