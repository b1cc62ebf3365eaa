"""Policies: what turns observations into chunks of actions."""
