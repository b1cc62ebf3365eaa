"""Runs vector envs and streams their observations to a policy server."""
