"""Serves a policy to env clients, and trains it on what they send back."""
